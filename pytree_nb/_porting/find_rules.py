"""`find_rules`: the rules between two models, found and checked by running both."""

from __future__ import annotations

import sys

from .._display.progress_bars import progress_bars
from ..core._analysis.repeated_layers import folded
from ..core._rules.rules import Rules
from ..core._runtime.progress import progress
from ..storage._errors import UsageError
from .effects import vary_constants
from .failure import explained, mismatch
from .proof import checked_rules
from .search import Search
from .step import Setting
from .target_layers import TargetLayers
from .trace import Example, first_traces, runner_of, tolerance


def find_rules(
    reference: object,
    target: object,
    args: Example,
    target_args: Example | None = None,
    *,
    rtol: float | None = None,
    tries: int = 200,
) -> Rules:
    """The rules that move one model's weights into another, found by running both on an example.

    They are checked before they are returned, and their first line says how well the outputs
    agreed. Copies of both models run in evaluation mode and in float32.

    Args:
        reference: The module of PyTorch, Flax NNX or Equinox that has the weights.
        target: A module that computes the same. Its weights may be random, or abstract in JAX.
        args: A tuple of arguments for `reference`, or a dict of keyword arguments.
        target_args: Those for `target`, if they are not the same arrays in its own library.
        rtol: The relative L2 error that counts as agreeing. By default it is 1e-4, or a few
            roundings where a model casts to 16 bits by itself.
        tries: How often the search may run the target without getting any further.

    Raises:
        MismatchError: It has the `rules` that were established, and the `layer` that disagrees.

    >>> import torch, pytree_nb as pt
    >>> from flax import nnx
    >>> reference, target = torch.nn.Linear(4, 4), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    >>> print(pt.find_rules(reference, target, (torch.randn(3, 4),)))
    # Checked by running both models. Their outputs agree within 1e-04: the error is ...
    weight => kernel | a b -> b a
    """
    if not isinstance(tries, int) or tries < 0:
        raise UsageError(f"tries must be a whole number, 0 or more; got {tries!r}.")
    theirs = runner_of(reference, args, "find_rules", widen=True)
    ours = runner_of(target, args if target_args is None else target_args, "find_rules", widen=True)
    varied = vary_constants(theirs)
    with progress_bars(sys.stderr, " runs"):
        with progress("finding rules", None) as advance:
            traces = first_traces(theirs, ours, ("the reference", "the target"), "target_args")
            setting = Setting(traces[0], ours, tolerance(rtol, *traces), advance)
            search = Search(setting, layers := TargetLayers(traces[1]), tries)
            del traces  # the target's activations are of no more use
            attempt = search.run()
        if attempt.agrees:
            return checked_rules(setting, attempt)
    why, sure, layer = explained(setting, layers, attempt)
    if search.gave_up:
        why += f" The search ended there after {tries} tries; tries= allows more."
    used = {slot.path for step in attempt.steps for slot in step.option.sources}
    if varied := [path for path in varied if path in used]:
        why += (
            " Constant leaves cannot be told apart, so the reference's copy ran with random values "
            f"in {folded(varied, theirs.own)}."
        )
    raise mismatch(why, setting, sure, layer)
