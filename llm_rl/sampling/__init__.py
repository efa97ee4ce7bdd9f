"""Three samplers behind one protocol: an embedded decoder, vLLM in the training processes, and vLLM servers.

A new sampler implements `protocol.Sampler`, tracks each request in an `OpenGroup`, and is chosen and started in
`backends.py`. docs/development.md lists all the steps.
"""
