"""Work on nets and messages: edits, folding, deploy nets, diffs, drawings and solvers."""
