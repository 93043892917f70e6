"""The memory that summaries need beyond the data: for one large array, and for a stream."""

import jax
import numpy as np
from footprint import peak_bytes

import expfam_jax as ef

FAMILY, COLUMNS, SHARD = ef.families.MultivariateNormal(20), 20, 100_000


def main():
    for rows in (100_000, 1_000_000, 10_000_000):
        x = jax.ShapeDtypeStruct((rows, COLUMNS), np.float64)
        memory = jax.jit(FAMILY.summarize).lower(x).compile().memory_analysis()
        print(
            f"{rows:11,} rows at once: data {memory.argument_size_in_bytes / 1e6:,.0f} MB, "
            f"work space {memory.temp_size_in_bytes / 1e6:.1f} MB, "
            f"result {memory.output_size_in_bytes:,} bytes"
        )
    rng = np.random.default_rng(0)
    total = FAMILY.summarize(rng.normal(size=(SHARD, COLUMNS)))
    for count in range(2, 101):
        total += FAMILY.summarize(rng.normal(size=(SHARD, COLUMNS)))
        if count in (10, 100):
            print(
                f"{int(total.nobs):11,} rows streamed: the process has peaked at {peak_bytes() / 1e6:,.0f} MB"
            )


if __name__ == "__main__":
    main()
