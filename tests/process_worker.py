"""One of the two processes of `test_processes`: python worker.py ADDRESS 2 RANK."""

import sys

import jax
import numpy as np

import expfam_jax as ef

POISSON = ef.families.Poisson()


def rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(301, 3))
    return {"X": X, "y": rng.poisson(np.exp(X @ [0.3, -0.2, 0.1]))}


def parts(count):
    return slice(count // 3), slice(count // 3, None)


def results(place):
    rng, data = np.random.default_rng(1), rows()
    X = rng.normal(size=(41, 5, 2))
    labels = (X[..., 0] + rng.normal(size=(41, 5)) + 1.5).astype(int).clip(0, 2)
    crf = ef.crf.fit(**place(X=X, labels=labels, lengths=rng.integers(1, 6, 41)), num_states=3)
    split = place(**data)
    glm = ef.glm.fit(POISSON, **split)
    gradient = jax.grad(lambda l2: ef.glm.fit(POISSON, **split, l2=l2).coef[1])(1.0)
    try:
        ef.glm.fit(POISSON, **place(X=data["X"], y=np.r_[data["y"][:-1], -1]))
    except ValueError as error:
        message = str(error)
    return {
        "glm": np.r_[glm.coef, glm.se, glm.deviance, glm.null_deviance, glm.nobs],
        "crf": np.r_[crf.coef.ravel(), crf.transition.ravel(), crf.objective],
        "many": ef.glm.fit_many(POISSON, data["X"][:43], **place(Y=data["y"].reshape(7, 43))).coef,
        "gradient": gradient,
        "error": message,
    }


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[3])
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(address, 2, rank)

    def own_part(**arrays):
        return ef.shard(**{name: array[parts(len(array))[rank]] for name, array in arrays.items()})

    np.savez(f"result-{rank}.npz", **results(own_part))
