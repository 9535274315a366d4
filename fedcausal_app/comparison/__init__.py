"""Many runs, and the tables that compare them. `docs/compare.md` is the manual."""
