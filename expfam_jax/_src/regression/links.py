"""Links by name, and the test of whether one is canonical for a family."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from expfam_jax._src.core.definition import Definition, compile_on_host, studied
from expfam_jax._src.core.form import Form
from expfam_jax._src.core.geometry import geometry

# Each name has the map from predictor to mean, and the θ per unit of predictor where the link is canonical.
_LINKS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "identity": (lambda eta: eta, 1.0),
    "log": (np.exp, 1.0),
    "logit": (lambda eta: softmax(np.pad(eta, (1, 0)))[1:], 1.0),
    "inverse": (lambda eta: 1 / eta, -1.0),
    "inverse_squared": (lambda eta: eta**-0.5, -0.5),
}


def link_scale(definition: Definition, link: Any) -> float:
    """Return the s for which θ = s·η under a canonical link, and raise for any other."""
    if isinstance(link, str) and link == "natural":
        return 1.0
    usable = _canonical_links(definition)
    if not isinstance(link, str) or link not in usable:
        names = " or ".join(map(repr, ["natural", *usable]))
        raise ValueError(f"link is {link!r}, but must be canonical for {definition.label}. Pass {names}.")
    return _LINKS[link][1]


@studied
def _canonical_links(definition: Definition) -> list[str]:
    """Return the links whose mean per trial is ∇A, at two settings of any other hyperparameters."""
    shape = geometry(definition)
    if shape.rank > shape.regressed:
        return []

    def means(z: Array, hyper: dict[str, Array]) -> Array:
        def at(factor: float) -> Array:
            moved = {
                name: jnp.ones_like(v) if name == "trials" else factor * v + factor - 1
                for name, v in hyper.items()
            }
            return jax.grad(shape.cumulant(Form(moved, definition)))(z)

        return jnp.stack([at(1.0), at(1.5)])

    mean = compile_on_host(definition, means, (shape.rank,))
    etas = np.geomspace(0.3, 3, 3 * shape.rank).reshape(3, -1)
    return [
        name
        for name, (inverse, scale) in _LINKS.items()
        if all(np.allclose(mean(scale * eta), inverse(eta), rtol=1e-4, atol=0) for eta in etas)
    ]
