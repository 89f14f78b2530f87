"""The drafter network and its families."""
