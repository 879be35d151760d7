strategy: hybrid
