"""Putting a result on disk, so that nothing is lost whenever the export stops."""
