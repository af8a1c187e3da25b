"""The step plan: a model's forward pass, recorded once and then run without Python.

    recording -> lowering -> Program -> placement -> Plan

Nothing here knows vLLM or any architecture.
"""
