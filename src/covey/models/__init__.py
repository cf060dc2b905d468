"""The built-in models: plain modules that know nothing of clients.

Each layer draws its own first weights in `reset_parameters`, and layers are registered in the
order in which they are made. So a model can be built one layer at a time, with the same weights.
"""
