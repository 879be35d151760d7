# @package _global_
PROFILING:
  RUNTIME_PROFILING:
    USE_PROFILER: true
