"""Tracing a model into a record, and replaying that."""
