"""Other federated methods, to compare with. None promises coverage at one site as PFCP does."""

from fedquantile.estimators.federated.baselines import naive_local, naive_osfl
from fedquantile.estimators.pooled.unweighted import FedCP, FedCPQQ
from fedquantile.estimators.pooled.weighted import CPhet, CPlab

__all__ = ["CPhet", "CPlab", "FedCP", "FedCPQQ", "naive_local", "naive_osfl"]
