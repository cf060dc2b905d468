"""SCAFFOLD that weighs models and controls by the clients' samples, as Flower's baseline does."""

from covey.algorithms.scaffold import Scaffold


class WeightedScaffold(Scaffold):
    """For runs with every client in every round."""

    weights = "samples"

    def send(self, message, work, state):
        sent = super().send(message, work, state)
        return sent.replace(averaged=sent.summed, summed={})

    def receive(self, mixed, state):
        mean = state.shared["control"]
        state.shared["control"] = {name: mean[name] + mixed.averaged[name] for name in mean}
        return mixed.update
