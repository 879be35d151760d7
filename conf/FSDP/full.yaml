strategy: full
