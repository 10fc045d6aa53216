"""Scripted engines, one for each wire protocol: `python -m frontends.engines PROTOCOL PORT STEP SCRIPTS MODEL`."""
