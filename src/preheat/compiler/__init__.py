"""Turns a model into a plan. Nothing here is needed to run one."""
