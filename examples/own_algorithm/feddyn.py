"""FedDyn (Acar et al. 2021) as a covey algorithm. Run it with config.yaml beside it."""

import covey


class FedDyn(covey.Algorithm):
    client_state = ("drift",)  # The sum of each client's updates: the paper's −∇L / alpha.
    shared_state = ("drift",)  # Their mean over all clients: the paper's −h / alpha.
    weights = "uniform"

    def __init__(self, alpha):
        self.alpha = alpha

    def gradient_term(self, state):
        shift = {name: self.alpha * drift for name, drift in state.client["drift"].items()}
        return covey.GradientTerm(pull=self.alpha, shift=shift)

    def send(self, message, work, state):
        drift = state.client["drift"]
        state.client["drift"] = {name: drift[name] + message.update[name] for name in drift}
        return message.replace(summed=dict(message.update))

    def receive(self, mixed, state):
        old = state.shared["drift"]
        new = {name: old[name] + mixed.summed[name] / mixed.population for name in old}
        state.shared["drift"] = new
        return {name: mixed.update[name] + new[name] for name in new}
