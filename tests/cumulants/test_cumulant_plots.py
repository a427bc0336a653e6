import numpy as np
import pytest
from hawkes_oracles import CHAIN
from matplotlib.figure import Figure

import contim_ppl as cp


def test_excitation_has_causes_along_the_bottom_and_labels_as_text():
    ax, labels = Figure().subplots(), ["$1 or $2", r"$\nonsense$", "_c"]
    assert cp.plot_excitation(CHAIN, labels, ax=ax) is ax
    ax.figure.draw_without_rendering()
    np.testing.assert_array_equal(ax.images[0].get_array(), CHAIN)
    assert [label.get_text() for label in ax.get_xticklabels()] == labels
    assert {text.get_position(): text.get_text() for text in ax.texts}[0, 1] == ".40"
    with pytest.raises(ValueError, match="2 labels for 3"):
        cp.plot_excitation(CHAIN, ["a", "b"], ax=ax)


def test_cumulants_level_off_at_their_closed_forms():
    ax = cp.plot_cumulants(cp.simulate_hawkes(CHAIN, 0.01, 5e6), ax=Figure().subplots())
    mean, *truths = (cumulant.sum() for cumulant in cp.hawkes_cumulants(CHAIN, 0.01))
    chosen = ax.lines[2].get_xdata()[0]
    for line, truth in zip(ax.lines, truths, strict=False):
        assert np.interp(1.5 * chosen, *line.get_data()) == pytest.approx(truth / mean, rel=0.1)
        assert line.get_ydata()[0] < 0.9 * truth / mean
