"""Every result prints as text and as HTML, in which users' names stay text; long fits show progress."""

import copy
import re
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import D_X, D_Y, close

import expfam_jax as ef

NAME, KEY = "<b>$a&b$", jax.random.key(0)
POISSON = ef.families.Poisson()
OWN = ef.Family(T=lambda x: x, A=jnp.exp, name=NAME)
FRAME = pd.DataFrame({NAME: np.ravel(D_X), "y": D_Y})
FIELD, AGREE = ef.graph.MarkovField([2, 2, 2], [(0, 1), (1, 2), (2, 0)]), [np.eye(2)] * 3
RESULTS = {
    "family": lambda: OWN.fit(D_Y),
    "glm": lambda: ef.glm.fit(POISSON, FRAME[[NAME]], D_Y),
    "many": lambda: ef.glm.fit_many(POISSON, FRAME[[NAME]], [D_Y, D_Y]),
    "formula": lambda: ef.glm.from_formula(f"y ~ `{NAME}`", FRAME, POISSON),
    "influence": lambda: RESULTS["formula"]().influence(FRAME.rename({0: NAME})),
    "kernel": lambda: ef.kernel.fit(OWN, ef.kernel.RBF(), D_X, D_Y),
    "mixture": lambda: ef.latent.fit_mixture(OWN, [0, 1, 0, 30, 31], 2, key=KEY, restarts=1),
    "net": lambda: ef.bayesnet.BayesNet({NAME: ef.bayesnet.Node()}).fit({NAME: [1, 2]}),
    "tagger": lambda: ef.crf.Tagger().fit([[[NAME], ["a"]]], [[NAME, "b"]]).strongest(),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_html_has_the_words_of_the_text(kind):
    result = RESULTS[kind]()
    page = ET.fromstring(result._repr_html_())
    assert {node.tag for node in page.iter()} <= {"div", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.find("table") is not None
    assert NAME in repr(result)
    assert " ".join(page.itertext()).split() == str(result).split()


def test_influence_shows_the_largest_distances_first():
    found = ef.glm.Influence(np.zeros(12), np.r_[np.nan, np.arange(11.0)], np.ones(12))
    lines = repr(found).splitlines()
    assert [line.split()[0] for line in lines[2:]] == [*map(str, range(11, 1, -1)), "..."]
    assert "(2, 6)" in repr(jax.tree.map(lambda part: part.reshape(2, 6), found))
    assert repr(jax.eval_shape(lambda same: same, found)) == "Influence(...)"


def test_control_characters_and_copies():
    summary = ef.glm.fit(POISSON, FRAME[[NAME]].set_axis(["a\n\x1b[2J"], axis=1), D_Y).summary()
    assert r"'a\n\x1b[2J'" in summary
    assert copy.deepcopy(summary)._repr_html_() == summary._repr_html_()


def test_results_without_their_numbers():
    seen = []
    jax.eval_shape(lambda x: seen.append(repr(OWN.fit(x))), jnp.ones(5))
    jax.grad(lambda x: seen.append(repr(OWN.fit(x))) or 0.0)(jnp.ones(5))
    assert seen[0] == repr(jax.tree.map(jnp.shape, OWN.fit(D_Y))) == "Fit(...)"
    assert "CONVERGED" in seen[1]


@pytest.mark.parametrize(
    ("run", "unit"),
    [
        (lambda **options: OWN.fit(D_Y, **options).theta, "steps"),
        (lambda **options: ef.graph.loopy(FIELD, AGREE, {0: 1}, **options).padded, "sweeps"),
        pytest.param(
            lambda **options: (
                ef.Family(T=jnp.log, support=ef.support.Counts(1)).fit([1, 1, 4], **options).theta
            ),
            "steps",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda **options: (
                ef.families.NegativeBinomial().fit([0, 1, 0, 9], estimate="shape", **options).theta
            ),
            "steps",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_progress(run, unit, capsys):
    shown = run(progress=True)
    jax.effects_barrier()
    assert unit in capsys.readouterr().err
    close(shown, run())
    assert not capsys.readouterr().err


def test_shared_parameters_have_standard_errors():
    normal = ef.Family(
        T=lambda x: (x, x**2), A=lambda t: -(t[0] ** 2) / (4 * t[1]) - 0.5 * jnp.log(-2 * t[1])
    )
    fit = ef.glm.fit(normal, D_X, D_Y)
    # The precision's relative standard error is √(2 / n).
    shown = re.search(r"parameters: \[(.*)\] \(std. errors \[(.*)\]\)", repr(fit))
    close(float(shown[2]), -float(shown[1]) * np.sqrt(2 / len(D_Y)), 1e-3)


def test_a_p_value_is_never_zero():
    assert "<2e-308" in repr(ef.glm.fit(POISSON, FRAME[[NAME]], 1000 * np.array(D_Y)))


def test_classes_numbered_from_one():
    with pytest.raises(ValueError, match="subtract 1"):
        ef.families.Categorical(6).fit([1, 6, 3])


@pytest.mark.core
def test_a_status_has_a_name():
    assert ef.Status(OWN.fit(D_Y).status).name == "CONVERGED"
    with pytest.raises(ValueError, match="not a valid Status"):
        ef.Status(np.int32(9))


def test_crfsuites_arguments_are_translated():
    with pytest.raises(TypeError, match=r"for c2, pass l2=2 \* c2"):
        ef.crf.Tagger(c1=0.1, c2=0.1)
