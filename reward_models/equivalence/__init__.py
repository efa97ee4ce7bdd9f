"""Whether a written answer equals the gold answer. Start with `comparison.py`.

An answer is accepted only if every part of it is understood. Notation that is not must match the gold answer as text.
"""
