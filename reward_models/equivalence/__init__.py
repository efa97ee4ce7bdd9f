"""Whether a written answer equals the gold answer. Start with `comparison.py`.

An answer is accepted only if all of it is read. What no reader understands must be the gold answer's own text.
"""
