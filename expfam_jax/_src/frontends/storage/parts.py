"""Store the parts of a fit that may contain a user's code: families, links, kernels and priors."""

from typing import Any

from expfam_jax._src.canonical.definition import Definition
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.conjugate.conjugate import Conjugate
from expfam_jax._src.family.family import Family
from expfam_jax._src.family.prior import NormalPrior
from expfam_jax._src.frontends.storage import probes
from expfam_jax._src.frontends.storage.codec import Kind, Reader, Slot, Writer, exactly, record, reference
from expfam_jax._src.frontends.storage.recipes import RECIPE, SUPPORTS, recipe_of
from expfam_jax._src.kernel import kernels
from expfam_jax._src.kernel.dual import DualPosterior
from expfam_jax._src.kernel.features import FeatureMap
from expfam_jax._src.matching.density import ConjugateDensity, Totals
from expfam_jax._src.matching.target import FlatPrior
from expfam_jax._src.regression.links import Link


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _describe_family(definition: Definition) -> dict[str, Any]:
    recipe = recipe_of(definition)
    probed = probes.probe_family(definition) if recipe is None else None
    return {"name": definition.name or "Family", "recipe": recipe, "probes": probed}


def _split_form(form: Form, writer: Writer) -> dict[str, Any]:
    slot = writer.slot("family", form.definition, lambda: _describe_family(form.definition))
    return {"functions": reference(slot), "hyper": form.hyper}


def _join_form(_: Reader, functions: Family, hyper: dict[str, Any]) -> Form:
    if hyper.keys() != functions.hyper.keys():
        raise ValueError(f"{functions.name} has the hyperparameters {list(hyper)}")
    return Form(hyper, functions._form.definition)


def _join_family(reader: Reader, functions: Family, hyper: dict[str, Any], unset: tuple[str, ...]) -> Family:
    return functions.tree_unflatten(unset, (_join_form(reader, functions, hyper),))


def _split_link(link: Link, writer: Writer) -> dict[str, Any]:
    slot = writer.slot("link", link, lambda: {"name": link.name, "probes": probes.probe_link(link)})
    return {"functions": reference(slot)}


def _split_density(density: ConjugateDensity, writer: Writer) -> dict[str, Any]:
    function: Any = density.log_base

    def describe() -> dict[str, Any]:
        return {"name": _name(function), "probes": probes.probe_log_base(function, density.form.definition)}

    code = None if function is None else reference(writer.slot("log_base", function, describe))
    fields = {name: getattr(density, name) for name in ("family", "totals", "rounding", "centre")}
    return fields | {"log_base": code}


def _kernel(tag: str, cls: Any, numbers: str, structure: str = "") -> Kind:
    """Return the kind of a kernel class with these numeric and structural fields.

    Only the structure goes through the constructor, whose checks would reject the numbers of a failed fit.
    """

    def join(_: Reader, **fields: Any) -> kernels.Kernel:
        kernel = cls(*(fields[name] for name in structure.split()))
        return kernel._with(**{name: fields[name] for name in numbers.split()})

    return record(tag, cls, f"{structure} {numbers}", settings=tuple(numbers.split()), join=join)


def _kernel_slot(kernel: kernels.Custom, writer: Writer) -> int:
    return writer.slot("kernel", kernel.f, lambda: {"name": _name(kernel.f)})


def _with_rows(kind: Kind, rows: str) -> Kind:
    """Extend a kind so that it probes any custom kernel on the stored `rows`, which it is known to accept."""

    def split(value: Any, writer: Writer) -> dict[str, Any]:
        fields = kind.split(value, writer)
        for part in (part for part in value.kernel._parts() if isinstance(part, kernels.Custom)):
            if (slot := writer.slots[_kernel_slot(part, writer)]).probes is None:
                slot.probes = probes.probe_kernel(part.f, part.parameters, fields[rows])
        return fields

    return kind._replace(split=split)


PARTS = [
    record("slot", Slot, "role node name recipe probes", host=True),
    record("probes", probes.Probes, "points values traits"),
    RECIPE,
    *SUPPORTS,
    Kind("form", exactly(Form), _split_form, _join_form, settings=("hyper",)),
    Kind(
        "family",
        lambda value: isinstance(value, Family),
        lambda family, writer: _split_form(family._form, writer) | {"unset": family._unset},
        _join_family,
        settings=("hyper",),
    ),
    Kind("link", exactly(Link), _split_link, lambda _, functions: functions),
    record("normal_prior", NormalPrior, "mean variance", settings=("mean", "variance")),
    record("flat_normal_prior", FlatPrior, "mean variance"),
    record("totals", Totals, "tau n0 extra"),
    record("belief", ConjugateDensity, "family totals rounding centre log_base", split=_split_density),
    _kernel("rbf_kernel", kernels.RBF, "lengthscale variance"),
    _kernel("matern_kernel", kernels.Matern, "lengthscale variance", "nu"),
    _kernel("periodic_kernel", kernels.Periodic, "period lengthscale variance"),
    _kernel("linear_kernel", kernels.Linear, "variance"),
    _kernel("polynomial_kernel", kernels.Polynomial, "offset variance", "degree"),
    _kernel("constant_kernel", kernels.Constant, "variance"),
    _kernel("custom_kernel", kernels.Custom, "parameters", "f")._replace(
        split=lambda k, writer: {"f": reference(_kernel_slot(k, writer)), "parameters": k.parameters}
    ),
    record("kernel_sum", kernels.Sum, "left right"),
    record("kernel_product", kernels.Product, "left right"),
    _with_rows(record("kernel_features", FeatureMap, "kernel landmarks root"), "landmarks"),
    _with_rows(record("dual_posterior", DualPosterior, "kernel X alpha flat beta gain reduced schur"), "X"),
]

CONJUGATE = Kind(
    "conjugate",
    exactly(Conjugate),
    lambda prior, _: {"belief": prior._density} | ({"names": prior._names} if prior._names else {}),
    lambda _, belief, names=None: Conjugate.tree_unflatten(names, (belief,)),
)
