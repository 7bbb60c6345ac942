"""The steps of an iteration: plan, dispatch, monitor, aggregate and commit. Start at `runner`."""
