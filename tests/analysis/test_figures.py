import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from likelihood_engine import analysis
from likelihood_engine.analysis._curve import Meaning

RANDOM = np.random.default_rng(0)
FEW = pd.DataFrame({"a": RANDOM.normal(size=500), "$\\b{$": RANDOM.normal(size=500)})
MANY = {"a": RANDOM.normal(8, 1, 20_000), "c": RANDOM.normal(size=20_000)}
X = np.linspace(-5, 12, 200)


def curves(mean):
    return {"x": analysis.Curve(X, stats.norm.pdf(X, RANDOM.normal(mean, 0.1, (20, 1))))}


def legend_of(holder):
    return [text.get_text() for text in holder.get_texts()]


def test_corners_are_overlaid_as_densities_within_one_range():
    axes = analysis.plot_corner({"_few": FEW, "many": MANY})
    histograms = axes[0, 0].patches
    for density, edges, _ in (patch.get_data() for patch in histograms):
        assert density @ np.diff(edges) == pytest.approx(1)
    assert len({patch.get_edgecolor() for patch in histograms}) == 2
    assert axes[1, 0].get_xlim() == (FEW["a"].min(), MANY["a"].max())
    assert [len(axes[index, index].patches) for index in (1, 2)] == [1, 1]
    assert legend_of(axes[0, 0].figure.legends[0]) == ["_few", "many"]
    axes[0, 0].figure.savefig(io.BytesIO())  # A name that was read as mathematics would fail here.


def test_a_second_call_leaves_the_first_in_view():
    figure = analysis.plot_corner(FEW, ["a"])[0, 0].figure
    (panel,) = analysis.plot_corner(MANY, ["a"], figure=figure).flat
    assert len(figure.axes) == 1 and len(panel.patches) == 2
    assert panel.get_xlim() == (FEW["a"].min(), MANY["a"].max())

    figure = analysis.plot_curves(curves(0))[0].figure
    (panel,) = analysis.plot_curves(curves(8), figure=figure)
    assert len({line.get_color() for line in panel.lines}) == 2
    assert panel.get_xlim()[0] < -3 and panel.get_xlim()[1] > 11


def test_stored_curves_keep_their_labels_and_their_axes(tmp_path):
    meaning = Meaning("z", "R (Gpc^-3)", "km", is_logarithmic=True, shown=(0.0, 2.0))
    rate = {"R": analysis.Curve(X, np.exp(X)[None]).meant(meaning)}
    result = analysis.with_curves(analysis._draws.as_result(FEW[["a"]]), rate)
    first, second = analysis.plot_curves({"stored": result, "other": curves(0) | rate})
    assert (first.get_xlabel(), first.get_ylabel()) == ("z (km)", "R (Gpc$^{-3}$)")
    assert (first.get_yscale(), first.get_xlim()) == ("log", (0, 2))
    assert (len(first.lines), len(second.lines)) == (2, 1)
    assert legend_of(first.get_legend()) == ["stored", "other"]


def test_what_cannot_be_drawn_is_named():
    with pytest.raises(ValueError, match="'theirs' holds no curves"):
        analysis.plot_curves({"ours": curves(0), "theirs": FEW})
    with pytest.raises(ValueError, match="no parameter 'z'"):
        analysis.plot_corner(FEW, ["z"])
    with pytest.raises(ValueError, match="as many numbers of each"):
        analysis.plot_corner({"a": [1.0, 2.0], "b": [1.0]})
