"""`python -m expfam_jax` runs a short tour."""

from expfam_jax._src.frontends.demo import main

if __name__ == "__main__":
    main()
