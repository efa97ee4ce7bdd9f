"""Whether a written answer equals the gold answer. Start with `comparison.py`.

An answer is accepted only if every part of it is understood. If its notation is not understood, it must match the gold
answer as text.
"""
