"""One file for each method. `fedavg.FedAvg` is the base class, and documents every hook."""
