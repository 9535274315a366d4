"""The methods and the server rules. `fedavg.FedAvg` is every method's base class."""
