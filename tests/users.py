"""Families as a user would write them: three functions, stock JAX, and no other hint."""

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, gammaln, logsumexp, multigammaln

import expfam_jax as ef

poisson = ef.Family(T=lambda x: x, A=jnp.exp, log_h=lambda x: -gammaln(x + 1))
bernoulli = ef.Family(T=lambda x: x, A=jax.nn.softplus)
naive_bernoulli = ef.Family(T=lambda x: x, A=lambda t: jnp.log(1 + jnp.exp(t)))
geometric = ef.Family(T=lambda x: x, A=lambda t: -jnp.log(-jnp.expm1(t)))
exponential = ef.Family(T=lambda x: x, A=lambda t: -jnp.log(-t))
unit_normal = ef.Family(
    T=lambda x: x, A=lambda t: t**2 / 2, log_h=lambda x: -(x**2 + jnp.log(2 * jnp.pi)) / 2
)
pareto = ef.Family(T=jnp.log, A=lambda t: -jnp.log(-1 - t))
zero_truncated = ef.Family(
    T=lambda x: x, A=lambda t: jnp.log(jnp.expm1(jnp.exp(t))), log_h=lambda x: -gammaln(x + 1)
)
chi_square = ef.Family(T=jnp.log, A=lambda t: gammaln(t + 1) + (t + 1) * jnp.log(2.0), log_h=lambda x: -x / 2)
# At θ = 0 this A is finite and convex, yet the domain is θ < −1.
inverse_chi = ef.Family(
    T=jnp.log, A=lambda t: gammaln((-t - 1) / 2) - (t + 3) / 2 * jnp.log(2.0), log_h=lambda x: -0.5 / x**2
)
normal = ef.Family(
    T=lambda x: (x, x**2),
    A=lambda t: -(t[0] ** 2) / (4 * t[1]) - 0.5 * jnp.log(-2 * t[1]),
    h=lambda x: (2 * jnp.pi) ** -0.5,
)
gamma = ef.Family(T=lambda x: (x, jnp.log(x)), A=lambda t: gammaln(t[1] + 1) - (t[1] + 1) * jnp.log(-t[0]))
stacked_gamma = ef.Family(
    T=lambda x: jnp.stack([x, jnp.log(x)]),
    A=lambda t: gammaln(t[1]) - t[1] * jnp.log(-t[0]),
    h=lambda x: 1 / x,
)
inverse_gamma = ef.Family(
    T=lambda x: (jnp.log(x), 1 / x), A=lambda t: gammaln(-t[0] - 1) + (t[0] + 1) * jnp.log(-t[1])
)
beta = ef.Family(T=lambda x: (jnp.log(x), jnp.log1p(-x)), A=lambda t: betaln(t[0] + 1, t[1] + 1))
gammaln_beta = ef.Family(
    T=lambda x: (jnp.log(x), jnp.log1p(-x)),
    A=lambda t: gammaln(t[0] + 1) + gammaln(t[1] + 1) - gammaln(t[0] + t[1] + 2),
)
inverse_gaussian = ef.Family(
    T=lambda x: (x, 1 / x),
    A=lambda t: -2 * jnp.sqrt(t[0] * t[1]) - 0.5 * jnp.log(-2 * t[1]),
    log_h=lambda x: -0.5 * jnp.log(2 * jnp.pi * x**3),
)
categorical = ef.Family(T=lambda x: x == jnp.arange(3), A=lambda t: logsumexp(t))
dirichlet = ef.Family(
    T=jnp.log, A=lambda t: jnp.sum(gammaln(t + 1)) - gammaln(jnp.sum(t + 1)), event_shape=(3,)
)
multivariate_normal = ef.Family(
    T=lambda x: (x, jnp.outer(x, x)),
    A=lambda t: -t[0] @ jnp.linalg.solve(t[1], t[0]) / 4 - jnp.linalg.slogdet(-2 * t[1])[1] / 2,
    h=lambda x: (2 * jnp.pi) ** -1.5,
    event_shape=(3,),
)
wishart = ef.Family(
    T=lambda x: (x, jnp.linalg.slogdet(x)[1]),
    A=lambda t: multigammaln(t[1] + 1.5, 2) - (t[1] + 1.5) * jnp.linalg.slogdet(-t[0])[1],
    event_shape=(2, 2),
)


class computed:
    """Families with a support in place of A."""

    normal = ef.Family(T=lambda x: (x, x**2), support=ef.support.Reals())
    gamma = ef.Family(T=lambda x: (x, jnp.log(x)), support=ef.support.Positive())
    beta = ef.Family(T=lambda x: (jnp.log(x), jnp.log1p(-x)), support=ef.support.Interval(0, 1))
    von_mises = ef.Family(T=lambda x: (jnp.cos(x), jnp.sin(x)), support=ef.support.Circle())
    poisson = ef.Family(T=lambda x: x, log_h=lambda x: -gammaln(x + 1), support=ef.support.Counts())
    geometric = ef.Family(T=lambda x: x, support=ef.support.Counts())
    com_poisson = ef.Family(T=lambda x: (x, -gammaln(x + 1)), support=ef.support.Counts())
    quartic = ef.Family(T=lambda x: jnp.stack([x, x**2, x**3, x**4]), support=ef.support.Reals())
    laplace = ef.Family(T=jnp.abs, support=ef.support.Reals())
