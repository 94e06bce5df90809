"""A module for each kind of file that a data set comes from.

Those for tables only split a file into cells of text. ``tables`` says what the cells mean, so that
a table is the same data set in every format. CSV's is ``outboard.wire.delimited``, since the
command line reads it too.
"""
