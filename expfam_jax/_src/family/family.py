"""The `Family` class, which reads and checks arguments and leaves the mathematics to its `Form`.

Most methods pass `_derive` a function of one θ, from `derived` or `distribution`, to map over the batch.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, concrete
from expfam_jax._src.base.compiling import SHORT_BLOCK, is_eager, round_up
from expfam_jax._src.base.keys import read_request
from expfam_jax._src.base.labels import check_broadcast, column_names
from expfam_jax._src.base.meshes import on_any_mesh
from expfam_jax._src.base.precision import eager, float_type, keeps_float64
from expfam_jax._src.base.snapshot import snapshot
from expfam_jax._src.base.text import entry, number, read_flag
from expfam_jax._src.canonical.definition import Function, Natural, check_trailing_shape
from expfam_jax._src.canonical.form import Form, is_portable
from expfam_jax._src.canonical.observations import restore_ends
from expfam_jax._src.canonical.summary import Summary, raise_for_sample, read_sample, summarize
from expfam_jax._src.canonical.support import Support, check_size
from expfam_jax._src.canonical.trees import unpacked
from expfam_jax._src.conjugate.conjugate import Conjugate, usual_prior
from expfam_jax._src.family import derived, distribution, free, methods
from expfam_jax._src.family.broadcasting import apply, batch_shape, is_local
from expfam_jax._src.family.construction import define, read_default_estimate, read_hyper
from expfam_jax._src.family.fit import Fit, fit, params_of
from expfam_jax._src.family.params import from_params
from expfam_jax._src.family.prior import NormalPrior
from expfam_jax._src.matching.indicators import is_matrix_free
from expfam_jax._src.solve.status import warn
from expfam_jax._src.unnormalized import sampling

_Args = ParamSpec("_Args")

# `cumulant` refuses a higher order, or a result with more entries, than these.
_HIGHEST_ORDER = 10
_LARGEST_CUMULANT = 2**27
# How many observations `log_prob` takes at a time when `A` is computed by quadrature.
_DENSITY_LANES = 2**18


@jax.tree_util.register_pytree_node_class
class Family:
    """An exponential family: the distributions p(x; θ) = h(x) exp(⟨θ, T(x)⟩ − A(θ)).

    Write `T`, `A` and `h` with `jax.numpy`, for one observation x and one natural parameter θ. The family
    derives its moments, its maximum-likelihood fit and its other methods from them.

    >>> from jax.scipy.special import gammaln
    >>> poisson = ef.Family(T=lambda x: x, A=jnp.exp, log_h=lambda x: -gammaln(x + 1))
    >>> round(float(poisson.moments(poisson.fit([1, 2, 6]).theta)), 10)
    3.0

    The methods share these arguments and shapes:

    - `theta` has the structure of T(x), which is an array or a tuple of arrays. `from_params` makes it from
      the usual parameters, such as a mean and a variance.
    - `x` has shape (..., *event_shape).
    - `theta`, `x` and the hyperparameters may have extra leading axes. These broadcast against each other,
      and the shape that they broadcast to is called `batch` below.

    Args:
        T: a function from x to the sufficient statistic, which is an array or a tuple of arrays.
        A: a function from θ to the log-partition function. You may leave it out if the `support` has up to
            three dimensions or is a small finite set. It is then computed numerically, and is NaN where the
            integral diverges or cannot be computed accurately.
        h: a function from x to the base measure. It is 1 if neither this nor `log_h` is given.
        log_h: a function from x to log h(x), in place of `h`.
        support: the set of possible observations, from `ef.support`. Outside it, log p is −inf.
        event_shape: the shape of one observation, if it is not a scalar and the support does not give it.
        domain: a function that returns whether θ is valid. An invalid θ raises an error, or gives NaN under
            `jit`.
        init: a valid θ. It is needed only if the automatic search for one fails.
        hyper: a dict of hyperparameters, such as a binomial's number of trials. Each is an array or a pytree
            of arrays, and is passed by keyword to every function that names it.
        name: what messages and summaries call the family.
        **hooks: optional functions and settings that replace or extend what is derived:

            - `to_params(theta)` returns a dict of the usual parameters, and `from_params(**params)` returns
              θ.
            - `from_free(z)` returns a valid θ for any real vector z, and `to_free(theta)` is its inverse.
            - `sample(key, theta)`, which returns one draw, `log_prob(theta, x)`, `natural(moments)`,
              `entropy(theta)`, `kl(theta_p, theta_q)`, `cdf(theta, x)` and `quantile(theta, q)` replace the
              derived methods.
            - `indicators(x)` returns the positions of the 1s in a flattened T(x) that is otherwise 0, and
              `dimension()` returns the number of free parameters. With both, a long θ needs neither T(x) nor
              the Fisher matrix to be formed.
            - `conjugate` is a conjugate prior in closed form, as an `ef.Conjugate.ClosedForm`.
            - `translate(theta, by)` returns the θ of x + by, which lets fits centre the data.
            - `dispersed(eta, dispersion)` returns θ, for a family whose GLMs have a dispersion.
            - `default_link` is the link that GLMs use, or its name.
            - `default_estimate` names the hyperparameters that GLMs estimate unless you set them.
    """

    __slots__ = ("_form", "_unset")

    def __init__(
        self,
        T: Function,
        A: Function | None = None,
        h: Function | None = None,
        *,
        log_h: Function | None = None,
        support: Support | None = None,
        event_shape: tuple[int, ...] = (),
        domain: Function | None = None,
        init: Natural = None,
        hyper: Mapping[str, Any] | None = None,
        name: str | None = None,
        **hooks: Any,
    ) -> None:
        unset = hooks.pop("default_estimate", None)
        self._form: Form = define(T, A, h, log_h, support, event_shape, domain, init, hyper, name, hooks)
        # These are the hyperparameters that a GLM will estimate. They are kept outside the definition, which
        # is the key to compiled code, so that setting one does not recompile.
        self._unset: tuple[str, ...] = read_default_estimate(unset, self._form.definition)

    def tree_flatten(self) -> tuple[tuple[Form], tuple[str, ...]]:
        """Return the pytree's children, whose leaves are the hyperparameters, and its static data."""
        return (self._form,), self._unset

    @classmethod
    def tree_unflatten(cls, unset: tuple[str, ...], children: tuple[Form]) -> "Family":
        """Rebuild a family from the result of `tree_flatten`."""
        family = object.__new__(cls)
        (family._form,), family._unset = children, unset
        return family

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, (self._unset, (self._form,))

    def _replace(self, values: Mapping[str, Any], unset: Iterable[str] | None = None) -> "Family":
        """Return a copy with these hyperparameter values, which are not checked.

        `unset` names those that a GLM should still estimate. By default, one that is given a value here is no
        longer estimated.
        """
        unset = set(self._unset) - set(values) if unset is None else unset
        form = Form(self._form.hyper | dict(values), self._form.definition)
        return self.tree_unflatten(tuple(sorted(unset)), (form,))

    @property
    def name(self) -> str:
        """What messages and summaries call the family."""
        return self._form.definition.name or "Family"

    @property
    def support(self) -> Support | None:
        """The set of possible observations, or None if the family declares none."""
        return self._form.definition.support

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return self._form.definition.event_shape

    @property
    def hyper(self) -> dict[str, Any]:
        """The hyperparameters, as a dict by name."""
        return unpacked(self._form.hyper, self._form.definition.hyper_layouts)

    def with_hyper(self, **values: Any) -> "Family":
        """Return a copy of the family with some hyperparameters replaced. Nothing recompiles.

        >>> float(ef.families.Binomial(10).with_hyper(trials=30).moments(0.0))
        15.0

        Args:
            **values: the new values, by name. Each keeps its original shape, after any leading batch axes.

        Returns:
            An `ef.Family`.
        """
        shapes = dict(self._form.definition.hyper_shapes)
        values = read_hyper(values, self._form.definition.hyper_layouts)
        for name, value in values.items():
            if name not in shapes:
                raise ValueError(f"{self.name} has no hyperparameter {name!r}. It has {list(shapes)}.")
            check_trailing_shape(value, shapes[name], name, "as it did when the family was made")
        return self._replace(values)

    def __repr__(self) -> str:
        layouts = dict(self._form.definition.hyper_layouts)

        def show(name: str, value: Any) -> str:
            if name in layouts:
                return f"<{layouts[name].size:,} numbers in {len(layouts[name].shapes):,} arrays>"
            known = concrete(value) if isinstance(value, jax.Array | np.ndarray | np.generic) else None
            return "..." if known is None else number(known)

        return f"{self.name}({', '.join(f'{k}={show(k, v)}' for k, v in self._form.hyper.items())})"

    @keeps_float64
    def log_prob(self, theta: Natural, x: Any) -> Array:
        """Return the log density or log probability, log p(x; θ).

        >>> ef.families.Poisson().log_prob(0.0, [0, 2.5]).tolist()
        [-1.0, -inf]

        Args:
            theta: the natural parameters.
            x: observations, of shape (..., *event_shape).

        Returns:
            An array of shape `batch`. It is −inf where x is outside a declared support.
        """
        self._check_labels({"theta": theta}, x=x)
        lanes = _DENSITY_LANES if self._computed else None
        return self._derive(derived.log_prob, {"theta": theta}, self._read_x(x), lanes, self._computed)

    def log_partition(self, theta: Natural) -> Array:
        """Return the log-partition function A(θ), with shape `batch`.

        >>> float(ef.families.Poisson().log_partition(0.0))
        1.0
        """
        return self.cumulant(theta, 0)

    def estimate_log_partition(self, key: Array, theta: Natural) -> tuple[Array, Array]:
        """Estimate A(θ) by annealed importance sampling (Neal, 2001).

        Use it when `A` has no closed form and the support is too large to sum or integrate over. It needs
        only `T`, `h` and the support.

        >>> coins = ef.Family(T=jnp.sum, support=ef.support.Finite([0, 1]), event_shape=(40,))
        >>> value, se = coins.estimate_log_partition(jax.random.key(0), 1.0)
        >>> print(f"{value:.1f} {40 * jnp.log(1 + jnp.e):.1f} {se < 0.01}")
        52.5 52.5 True

        Args:
            key: a JAX random key.
            theta: the natural parameters.

        Returns:
            The estimate and its standard error, each with the leading axes of θ. If the Markov chains do not
            mix, the standard error is inf. If `A` is not finite, both are NaN. Either case gives a warning.
        """
        self._check_labels({"theta": theta})
        key, parts = read_request(key, ())[0], self._form.layout.read(theta, "theta")
        return sampling.log_partition(self._form, parts, key)

    @keeps_float64
    def statistic(self, x: Any) -> Natural:
        """Return the sufficient statistic T(x).

        >>> ef.families.Categorical(3).statistic([0, 2]).shape
        (2, 3)

        Args:
            x: observations, of shape (..., *event_shape).

        Returns:
            An array or a tuple of arrays with the structure of θ, after the leading axes of x.
        """
        x = self._read_x(x)
        return apply(derived.statistic, self._form, (), (x,), (len(self.event_shape),), float_type(x))

    @keeps_float64
    def moments(self, theta: Natural) -> Natural:
        """Return the mean parameters E[T(x)] = ∇A(θ), which have the structure and shape of θ.

        >>> float(ef.families.Poisson().moments(0.0))
        1.0
        """
        return self._derive(derived.moments, {"theta": theta}, on_host=self._computed)

    def fisher(self, theta: Natural) -> Array:
        """Return the Fisher information of one observation, Cov[T(x)] = ∇²A(θ).

        >>> float(ef.families.Bernoulli().fisher(0.0))
        0.25

        Returns:
            An array of shape (*batch, d, d), where d is the length of θ flattened. For a scalar θ, the last
            two axes are left out.
        """
        return self.cumulant(theta, 2)

    @keeps_float64
    def cumulant(self, theta: Natural, order: int) -> Array:
        """Return a cumulant of T(x), which is a derivative of `A` at θ.

        >>> float(ef.families.Bernoulli().cumulant(0.0, 4))
        -0.125

        Args:
            theta: the natural parameters.
            order: from 0 to 10. Order 0 gives A(θ), order 1 the mean and order 2 the covariance.

        Returns:
            An array of shape `batch`, followed by `order` axes that each run over θ flattened. For a scalar
            θ, those axes are left out.
        """
        order, size = check_size("order", order, 0), self._form.layout.size
        if order > _HIGHEST_ORDER or size**order > _LARGEST_CUMULANT:
            raise ValueError(
                f"A cumulant of order {order} over {size:,} entries of θ is too large: the limits are "
                f"order {_HIGHEST_ORDER} and {_LARGEST_CUMULANT:,} numbers. Take jax.jvp of moments instead."
            )
        return self._derive(derived.Cumulant(order), {"theta": theta}, on_host=self._computed)

    @eager("theta_p", "theta_q", needs_jax=lambda _: True)
    def kl(self, theta_p: Natural, theta_q: Natural) -> Array:
        """Return the Kullback-Leibler divergence KL(p ‖ q) between two members of the family.

        It equals A(θq) − A(θp) − ⟨∇A(θp), θq − θp⟩, and is computed accurately even where those terms cancel.

        >>> round(float(ef.families.Poisson().kl(0.0, 1.0)), 6)
        0.718282

        Args:
            theta_p: the natural parameters of p, under which the expectation is taken.
            theta_q: the natural parameters of q.

        Returns:
            An array of shape `batch`. Where rounding leaves too few digits it is NaN, with a warning.
        """
        thetas, definition = {"theta_p": theta_p, "theta_q": theta_q}, self._form.definition
        value = self._derive(distribution.kl, thetas, on_host=self._computed)
        if (known := concrete(value)) is None or not np.isnan(known).any():
            return value
        # A NaN between two valid θ is due to cancellation. Integrating log p − log q may avoid it.
        valid = np.isfinite(np.add(self.log_partition(theta_p), self.log_partition(theta_q)))
        failed = np.isnan(known) & valid
        if failed.any() and definition.hooks.log_prob is not None and definition.is_integrable:
            integral = self._derive(
                distribution.mean_log_ratio, thetas, lanes=distribution.LANES, on_host=True
            )
            value = (np if is_local(value) else jax.numpy).where(failed, integral, value)
        if (failed := failed & np.isnan(np.asarray(value))).any():
            warn(
                f"{failed.sum():,} of {failed.size:,} KL divergences are NaN: the terms of A are so much "
                "larger than their difference that rounding hides it, as when a mean is far larger than its "
                "spread. Centre x, or give the family the hook kl=lambda theta_p, theta_q: ..."
            )
        return value

    @keeps_float64
    def natural(self, moments: Natural) -> Natural:
        """Convert mean parameters to natural parameters. This is the inverse of `moments`.

        >>> float(ef.families.Bernoulli().natural(0.5))
        0.0

        Args:
            moments: the value of E[T(x)] to match, shaped like θ.

        Returns:
            θ. Where no θ has these moments it is NaN, with a warning.
        """
        moments = self._form.layout.read(moments, "moments")
        form, dtype = self._form, float_type(moments)
        needs_solver = form.definition.hooks.natural is None and not is_matrix_free(form)
        theta, solved = apply(
            derived.natural, form, (moments,), (), (), dtype, on_host=needs_solver, blocked=True
        )
        if (solved := concrete(solved)) is not None and not solved.all():
            where = entry("moments", np.argwhere(~solved)[0])
            warn(
                f"Found no θ for {where} ({np.sum(~solved):,} of {solved.size:,} failed), so it is NaN. "
                "Moments must lie strictly inside the range of T(x), by more than rounding."
            )
        return theta

    @keeps_float64
    def entropy(self, theta: Natural) -> Array:
        """Return the entropy −E[log p(x; θ)] in nats, with shape `batch`.

        It equals A(θ) − ⟨θ, ∇A(θ)⟩ − E[log h(x)]. The method raises if E[log h(x)] cannot be computed.

        >>> round(float(ef.families.Bernoulli().entropy(0.0)), 6)
        0.693147
        """
        return self._integrate("entropy", theta)

    @keeps_float64
    def expect(self, theta: Natural, f: Function) -> Any:
        """Return the expectation E[f(x)], by quadrature or summation.

        The support must have up to three dimensions or be a small finite set.

        >>> float(ef.families.Bernoulli().expect(0.0, lambda x: 6 * x + 1))
        4.0

        Args:
            theta: the natural parameters.
            f: a function of one observation, which returns an array or a pytree of arrays.

        Returns:
            The structure that `f` returns, with leading axes `batch`. It is NaN where the integral cannot be
            computed accurately.
        """
        if not callable(f):
            raise TypeError(f"f is {f!r}, but must be a function of one observation, as in lambda x: x**2.")
        f = snapshot(f, np.zeros(self.event_shape))
        return self._derive(
            distribution.Expectation(f), {"theta": theta}, lanes=distribution.EXPECTATION_LANES, on_host=True
        )

    @keeps_float64
    def cdf(self, theta: Natural, x: Any) -> Array:
        """Return the cumulative distribution function P(X ≤ x), for a family of scalar observations.

        >>> ef.families.Bernoulli().cdf(0.0, [-1, 0, 0.5, 1]).tolist()
        [0.0, 0.5, 0.5, 1.0]

        Args:
            theta: the natural parameters.
            x: points, of any shape. Angles run from −π to π.

        Returns:
            Probabilities, of shape `batch`.
        """
        self._check_labels({"theta": theta}, x=x)
        return self._integrate("cdf", theta, self._read_x(self._read_scalars(x, "x", "cdf")))

    @keeps_float64
    def quantile(self, theta: Natural, q: Any) -> Array:
        """Return the least x with P(X ≤ x) ≥ q, for a family of scalar observations.

        >>> ef.families.Bernoulli().quantile(0.0, [0.5, 0.51]).tolist()
        [0.0, 1.0]

        Args:
            theta: the natural parameters.
            q: probabilities from 0 to 1, of any shape. 0 and 1 give the ends of the support.

        Returns:
            Floats, even for a discrete family. The shape is that of `q` broadcast with `batch`.
        """
        self._check_labels({"theta": theta}, q=q)
        q = self._read_scalars(q, "q", "quantile")
        known = concrete(q)
        if known is not None and (outside := (known < 0) | (known > 1)).any():
            index = np.argwhere(outside)[0]
            raise ValueError(
                f"{entry('q', index)} must be a probability, from 0 to 1. Divide percentages by 100."
            )
        return self._integrate("quantile", theta, q)

    @keeps_float64
    def sample(self, key: Array, theta: Natural, shape: int | tuple[int, ...] = ()) -> Array:
        """Draw random observations from p(x; θ).

        A family without a `sample` hook is sampled by inverting its cdf. If the support is too large for
        that, the draws come from Markov chains, with a warning if the chains do not mix. A continuous scalar
        draw is differentiable in θ and the hyperparameters, with the value of its cdf held fixed.

        >>> ef.families.Poisson().sample(jax.random.key(0), [0.0, 1.0], (5,)).shape
        (5, 2)

        Args:
            key: a JAX random key.
            theta: the natural parameters.
            shape: the number or shape of the draws to make for each θ.

        Returns:
            An array of shape (*shape, *batch, *event_shape).
        """
        key, shape = read_request(key, shape)
        form, hooks, parts = self._form, self._form.definition.hooks, self._form.layout.read(theta, "theta")
        exact = hooks.sample or hooks.quantile or form.definition.is_integrable
        # With no exact sampler, the draws come from Markov chains.
        if not exact and sampling.kind_of(form.definition):
            self._check_labels({"theta": theta})
            draws = sampling.sample(form, parts, key, shape)
            draws = np.asarray(draws) if is_eager() else draws
            return jax.device_put(distribution.as_observation(form, draws))
        shape, lanes = shape + batch_shape(form, (parts,)), self._lanes("sample")
        count, local = math.prod(shape), is_local((form, parts, key))
        # An eager call inverts the cdf on the host, at the same uniform draws that a traced one uses.
        if local and lanes and count and hooks.sample is None and hooks.quantile is None:
            padded = derived.uniforms(key, count=round_up(count, SHORT_BLOCK), dtype=float_type(parts))
            levels = np.asarray(padded)[:count].reshape(shape)
            draws = self._derive(distribution.draw_at, {"theta": theta}, levels, on_host=True, observed=False)
            return jax.device_put(distribution.as_observation(form, np.asarray(draws)))
        indices = (np if local else jax.numpy).arange(count, dtype=np.uint32).reshape(shape)
        return self._derive(derived.draw, {"theta": theta}, indices, lanes, observed=False, key=key)

    @keeps_float64
    def to_params(self, theta: Natural) -> dict[str, Array]:
        """Convert θ to a dict of the family's usual parameters, or to `{'theta': θ}` if it names none.

        >>> float(ef.families.Poisson().to_params(0.0)["rate"])
        1.0
        """
        return self._derive(params_of, {"theta": theta}, on_host=self._computed)

    @keeps_float64
    def from_params(self, **params: Any) -> Natural:
        """Convert the family's usual parameters to θ. This is the inverse of `to_params`.

        >>> [float(part) for part in ef.families.Gamma().from_params(shape=2.0, rate=3.0)]
        [-3.0, 1.0]

        Args:
            **params: the parameters, by name. Their leading axes broadcast, and become those of θ.
        """
        return from_params(self._form, params)

    @property
    def free_size(self) -> int:
        """The length of the vectors that `from_free` takes."""
        return free.free_size(self._form.definition)

    @keeps_float64
    def from_free(self, z: Any) -> Natural:
        """Map an unconstrained vector, such as a neural network's output, to a valid θ.

        The map is smooth and one-to-one. Without a `from_free` hook, it solves θ + ∇A(θ) = z in minimal
        coordinates, that is, with any redundant statistics removed.

        >>> normal = ef.families.Normal()
        >>> {name: float(value) for name, value in normal.to_params(normal.from_free([3.0, 0.0])).items()}
        {'mean': 3.0, 'variance': 1.0}

        Args:
            z: any real numbers, of shape (..., free_size).

        Returns:
            θ, with the leading axes of z.
        """
        return free.batched_from_free(self._form, z)

    @keeps_float64
    def to_free(self, theta: Natural) -> Array:
        """Map θ to an unconstrained vector of shape (..., free_size). This is the inverse of `from_free`.

        >>> ef.families.Categorical(3).to_free([1.0, 3.0, 0.0]).tolist()
        [2.0, -1.0]
        """
        z = self._derive(free.to_free, {"theta": theta}, on_host=self._computed)
        free.report_unreached(self._form, theta, z)
        return z

    @keeps_float64
    def cross_entropy(self, moments: Natural, theta: Natural) -> Array:
        """Return A(θ) − ⟨θ, moments⟩, a loss for fitting θ to soft targets.

        It is the mean of log h(x) − log p(x; θ) under any distribution of x that has these moments. Its
        gradient in θ is ∇A(θ) − moments.

        >>> round(float(ef.families.Categorical(3).cross_entropy([0.5, 0.5, 0.0], [0.0, 0.0, 0.0])), 6)
        1.098612

        Args:
            moments: the target value of E[T(x)], shaped like θ. For classes, these are probabilities.
            theta: the natural parameters.

        Returns:
            An array of shape `batch`.
        """
        arguments = {"theta": theta, "moments": moments}
        return self._derive(derived.cross_entropy, arguments, on_host=self._computed, num_thetas=1)

    @eager("x", "weights")
    def summarize(self, x: Any, weights: Any = None) -> Summary:
        """Reduce observations to their sufficient statistics, so that data can be fitted in pieces.

        >>> poisson = ef.families.Poisson()
        >>> float((poisson.summarize([1, 2]) + poisson.summarize([6])).nobs)
        3.0

        Args:
            x: observations, of shape (n, *event_shape).
            weights: (n,) how many times each row counts.

        Returns:
            An `ef.Summary`. Summaries combine with `+`, and `fit` takes one in place of x.
        """
        names, (form, x, weights) = column_names(x), read_sample(self._form, x, weights)
        summary = dataclasses.replace(summarize(form, x, weights), _names=names)
        if (valid := concrete(summary._statistics.valid)) is not None and not valid:
            raise_for_sample(form, x, weights)
        return summary

    def fit(
        self,
        x: Any,
        weights: Any = None,
        prior: NormalPrior | Conjugate | None = None,
        estimate: str | Sequence[str] = (),
        *,
        progress: bool = False,
        method: str = "likelihood",
        l1: Any = 0.0,
        key: Array | None = None,
    ) -> Fit:
        """Estimate θ from a sample, by maximum likelihood unless you ask otherwise.

        The maximum-likelihood estimate is the θ whose moments equal the sample mean of T(x).

        >>> fit = ef.families.Normal().fit([1.0, 2.0, 6.0], weights=[2, 1, 1])
        >>> float(fit.params["mean"]), float(fit.params["variance"])
        (2.5, 4.25)

        Args:
            x: observations, of shape (n, *event_shape). The method 'likelihood' also takes an `ef.Summary`.
            weights: (n,) how many times each row counts.
            prior: an `ef.NormalPrior` or an `ef.Conjugate`, which makes the estimate the posterior mode. It
                is for the method 'likelihood' only.
            estimate: the names of hyperparameters to estimate together with θ, by the likelihood. Their
                estimates are in `fit.family.hyper`.
            progress: whether to show a progress bar.
            method: 'likelihood', or one of three methods that do not need `A`. 'score' is score matching
                (Hyvärinen, 2005), for a continuous support. 'pseudo' is pseudo-likelihood (Besag, 1975), for
                a discrete one. 'mcmc' is Monte Carlo maximum likelihood (Geyer and Thompson, 1992).
            l1: a lasso penalty for 'score' and 'pseudo', which gives exact zeros. Σ l1 · |θ| is added to the
                loss summed over the rows. It is a number or is shaped like θ, and one number may stand for a
                whole array in a tuple.
            key: the JAX random key for 'mcmc'.

        Returns:
            An `ef.Fit`, with the estimate in `theta` and `params`, and how the fit ended in `status`.
        """
        shown = read_flag(progress, "progress")
        methods.check_arguments(method, x, prior, estimate, l1)
        if method == "likelihood":
            return fit(self, x, weights, prior, estimate, shown)
        return methods.fit(self, x, weights, method, l1, key, shown)

    def prior(self, **params: Any) -> Conjugate:
        """Return the family's conjugate prior, if it has one in closed form.

        For any other family, construct an `ef.Conjugate` directly.

        >>> float(ef.families.Bernoulli().prior(a=2.0, b=3.0).update([1, 1, 0]).params["a"])
        4.0

        Args:
            **params: the usual parameters of the prior, such as `a` and `b` of a Bernoulli's beta prior.

        Returns:
            An `ef.Conjugate`, whose `update` gives the posterior.
        """
        return usual_prior(self, params)

    def _check_labels(self, thetas: dict[str, Natural], **observations: Any) -> None:
        """Raise unless the pandas arguments and hyperparameters that broadcast have the same labels."""
        ranks = [len(shape) for shape in self._form.layout.shapes]
        given = {
            name: (self._form.hyper[name], rank) for name, rank in self._form.definition.hyper_ranks.items()
        }
        for name, theta in thetas.items():
            parts = theta if isinstance(theta, tuple | list) and len(ranks) > 1 else [theta]
            for k, part in enumerate(zip(parts, ranks, strict=False)):
                given[f"{name}[{k}]" if len(ranks) > 1 else name] = part
        check_broadcast(given | {name: (x, len(self.event_shape)) for name, x in observations.items()})

    def _read_x(self, x: Any) -> Any:
        """Return observations as an array, after checking their trailing shape."""
        check_trailing_shape(x := as_numbers(x, "x"), self.event_shape, "x", "the shape of one observation")
        # A small JAX array is moved to NumPy, since each JAX operation on it would compile for its shape.
        local = isinstance(x, jax.Array) and is_local(x) and not jax.typeof(x).weak_type
        return restore_ends(self._form, np.asarray(x) if local else x)

    def _read_scalars(self, value: Any, name: str, method: str) -> Any:
        """Return the argument of `cdf` or `quantile` as an array. Raise unless observations are scalars."""
        if self.event_shape:
            raise ValueError(
                f"{self._form.definition.label} has no {method}, since its observations have shape "
                f"{self.event_shape} and no order. Use draws from sample instead."
            )
        return as_numbers(value, name)

    @property
    def _computed(self) -> bool:
        """Whether `A` is computed by quadrature or summation."""
        return self._form.definition.is_computed

    def _lanes(self, hook: str) -> int | None:
        """Return how many items to process at a time if this method needs a quadrature, or else None."""
        definition = self._form.definition
        closed = getattr(definition.hooks, hook) is not None and not definition.is_computed
        return distribution.LANES if definition.is_integrable and not closed else None

    def _integrate(self, name: str, theta: Natural, x: Any = None) -> Array:
        """Evaluate the method `name` by the family's hook if it has one, and otherwise by quadrature."""
        lanes, hook = self._lanes(name), getattr(self._form.definition.hooks, name)
        on_host = lanes is not None or is_portable(hook)
        function = getattr(distribution, name)
        return self._derive(function, {"theta": theta}, x, lanes, on_host, observed=name == "cdf")

    @on_any_mesh
    def _derive(
        self,
        function: Function,
        thetas: dict[str, Natural],
        /,
        x: Any = None,
        lanes: int | None = None,
        on_host: bool = False,
        observed: bool = True,
        key: Array | None = None,
        num_thetas: int = 2,
    ) -> Any:
        """Map a function of one θ over the batch, and raise if a θ is outside a declared domain.

        Args:
            function: it takes the form, each of `thetas` flattened, any `key`, and one item of `x`.
            thetas: the arguments that are shaped like θ, by the names that error messages use.
            x: observations if `observed`, and otherwise scalars such as probabilities.
            lanes: how many items to process at a time, if `function` contains a quadrature.
            on_host: whether an eager call should run on the host backend.
            observed: whether `x` holds observations.
            key: the random key, if `function` makes draws. `x` then holds the index of each draw.
            num_thetas: how many of `thetas` are natural parameters. The rest are moments, which the domain
                does not restrict.
        """
        self._check_labels(thetas)
        form = self._form
        parts = tuple(form.layout.read(theta, name) for name, theta in thetas.items())
        others, ranks = ((), ()) if x is None else ((x,), (len(self.event_shape) * observed,))
        dtype = float_type(parts, x if key is None else None)
        options: dict[str, Any] = {"on_host": on_host, "observed": observed, "lanes": lanes, "key": key}
        checked = derived.Checked(function, min(len(parts), num_thetas))
        result, rejected = apply(checked, form, parts, others, ranks, dtype, blocked=not others, **options)
        for name, outside in zip(thetas, rejected, strict=False) if form.definition.domain else ():
            if (outside := concrete(outside)) is not None and outside.any():
                raise ValueError(
                    f"{entry(name, np.argwhere(outside)[0] if not others else ())} is outside the domain of "
                    f"{form.definition.label}. It must be a natural parameter: from_params makes one."
                )
        return result


def catalogued(constructor: Callable[_Args, Family]) -> Callable[_Args, Family]:
    """Decorate a catalogue constructor to record its call, so that its families can be saved by name."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(*args: _Args.args, **kwargs: _Args.kwargs) -> Family:
        family = constructor(*args, **kwargs)
        definition, given = family._form.definition, signature.bind(*args, **kwargs).arguments
        # Hyperparameters may be traced, and are saved separately, so their example values are recorded.
        values = {name: definition.example_hyper.get(name, value) for name, value in given.items()}
        definition.remember(construct, **{name: np.asarray(value).tolist() for name, value in values.items()})
        return family

    return construct


def form_of(family: Any) -> Form:
    """Return the canonical form of what a user passed as a family."""
    if not isinstance(family, Family):
        hint = f"Call it: {family.__name__}(...)." if inspect.isfunction(family) else "See ef.families."
        raise TypeError(f"family is {family!r}, but must be an ef.Family. {hint}")
    return family._form
