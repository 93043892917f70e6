"""Peak memory of an eager `fit_many` as the models grow tenfold, each size in a process of its own."""

import subprocess
import sys
import time


def measure(models):
    import jax
    from footprint import peak_bytes
    from programs import simulate
    from timing import POISSON

    import expfam_jax as ef

    X, Y = simulate(models)
    start = time.perf_counter()
    assert jax.block_until_ready(ef.glm.fit_many(POISSON, X, Y)).converged.all()
    seconds = time.perf_counter() - start
    print(Y.nbytes, peak_bytes(), seconds)


def main():
    base = None
    for models in (1000, 20_000, 200_000):
        output = subprocess.run(
            [sys.executable, __file__, str(models)], check=True, stdout=subprocess.PIPE
        ).stdout
        size, peak, seconds = map(float, output.split())
        growth = "" if base is None else f" = the first + {(peak - base) / size:.2f} Y"
        print(
            f"{models:7,} models, {seconds:4.1f} s: Y {size / 1e6:3.0f} MB, peak {peak / 1e6:,.0f} MB{growth}"
        )
        base = base or peak


if __name__ == "__main__":
    measure(int(sys.argv[1])) if sys.argv[1:] else main()
