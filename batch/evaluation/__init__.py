"""The metrics of `rubricd eval`. Each is accumulated record by record, in constant memory."""
