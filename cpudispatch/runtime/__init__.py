"""Running generated code: tasks, programs and the worker pool."""
