"""The round: plan, load, local steps, send, filter, mix, receive.

It knows the protocols of `core`, and imports no algorithm, executor or other part.
"""
