"""Other federated methods, to compare with. None promises coverage at one site as PFCP does."""

from fedquantile.baselines.unweighted import FedCP, FedCPQQ, naive_local, naive_osfl
from fedquantile.baselines.weighted import CPhet, CPlab

__all__ = ["CPhet", "CPlab", "FedCP", "FedCPQQ", "naive_local", "naive_osfl"]
