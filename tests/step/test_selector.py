"""The selector on its own, with batches whose runs fail as a test tells them to."""

from contextlib import suppress

import pytest

from lightning_dpx import DPXError, DPXWarning
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.errors import NeedsSlicesError, Notes, ViewError
from lightning_dpx.step.selector import Mode, Selector
from lightning_dpx.step.snapshot import Snapshot
from lightning_dpx.view_choice import ViewChoice


def selector(option="auto", earlier=None):
    return Selector("training", option, SoloGroup(), Notes(speaks=True), earlier)


class Scripted:
    """Each run calls the next of `actions`, and adds to `state` if there is one."""

    line = "model.py:7"

    def __init__(self, selector, *actions, state=None):
        self.selector, self.actions, self.state = selector, list(actions), state
        self.views, self.snapshots = [], 0

    def run(self):
        self.views.append(self.selector.choice.name)
        if self.state is not None:
            self.state.append("step")
        if self.actions:
            self.actions.pop(0)()
        self.selector.raise_caught_error()
        self.selector.commit()

    def snapshot(self):
        self.snapshots += 1
        return Snapshot([self.state], with_weights=False)

    def forget(self):
        pass

    def reload(self):
        return True


def raising(kind, text="it fails"):
    def action():
        raise kind(text, "Mend it.", "train.py:3") if kind is NeedsSlicesError else kind(text)

    return action


def run(chooser, *actions, **settings):
    batch = Scripted(chooser, *actions, **settings)
    chooser.run(batch)
    return batch


def test_only_the_first_step_is_a_probe_with_a_snapshot():
    chooser = selector()
    assert (chooser.mode, chooser.choice) == (Mode.PROBING, ViewChoice("global"))
    assert [run(chooser).snapshots for _ in range(3)] == [1, 0, 0]
    assert (chooser.mode, chooser.choice) == (Mode.GLOBAL, ViewChoice("global", has_run=True))


def test_a_failed_probe_is_undone_and_runs_on_slices(capsys):
    chooser = selector()
    batch = run(chooser, raising(NeedsSlicesError, "of a test"), state=[])
    assert (batch.views, batch.state) == (["global", "slice"], ["step"])
    assert chooser.choice == ViewChoice("slice", "of a test (train.py:3)", has_run=True)
    said = capsys.readouterr().out
    assert said.startswith("dpx: training takes slices, because of a test (train.py:3). So dropout")
    assert said.endswith("depend on the device count. Mend it.\n")


def test_a_view_error_counts_also_if_it_is_caught_or_replaced():
    def catches():
        with suppress(RuntimeError):
            raise ViewError("No rule.")

    def replaces():
        catches()
        raise OSError

    assert [run(selector(), action).views for action in (catches, replaces)] == [["global", "slice"]] * 2


def test_an_error_that_only_the_view_causes_chooses_slices():
    batch = run(selector(), raising(TypeError), raising(TypeError), state=[])
    assert (batch.views, batch.state) == (["global", "global", "slice"], ["step"])


@pytest.mark.parametrize("kind", [ConnectionError, ValueError])
def test_a_passing_error_is_raised_and_chooses_nothing(kind):
    chooser = selector()
    with pytest.raises(kind):
        run(chooser, raising(kind))
    assert chooser.mode is Mode.PROBING


def test_an_error_that_slices_repeat_is_raised_as_the_global_batch_gave_it():
    with pytest.raises(ValueError, match="8 rows"):
        run(selector(), *(raising(ValueError, f"{rows} rows") for rows in (8, 8, 4)))


def test_a_later_failure_is_repeated_only_where_steps_keep_no_state():
    stateless, stateful, state = selector(), selector(), []
    run(stateless)
    with pytest.warns(DPXWarning, match="goes on with slices"):
        assert run(stateless, raising(ViewError)).views == ["global", "slice"]
    run(stateful, state=state)
    with pytest.raises(DPXError, match="count it twice"):
        run(stateful, raising(ViewError), state=state)


def test_state_that_first_changes_in_the_failing_step_prevents_its_repeat():
    chooser, state = selector(), []
    run(chooser, state.clear, state=state)
    with pytest.raises(DPXError, match="count it twice"):
        run(chooser, raising(ViewError), state=state)


def test_a_later_step_is_not_repeated_after_its_backward():
    chooser = selector()
    run(chooser)
    with pytest.raises(ViewError):
        run(chooser, lambda: (chooser.before_backward(), raising(ViewError)()))


def test_a_view_that_was_asked_for_never_changes():
    forced = selector("global")
    with pytest.raises(ViewError):
        run(forced, raising(ViewError))
    with pytest.raises(DPXError, match=r'view="global" cannot .* because of a test'):
        forced.report("of a test")
    assert run(selector("slice", earlier="global")).views == ["slice"]


def test_the_first_reason_stays_and_a_resumed_run_keeps_its_slices():
    chooser = selector(earlier="slice")
    chooser.report("of a test")
    assert chooser.choice == ViewChoice("slice", "the checkpoint was written on slices", has_run=True)
