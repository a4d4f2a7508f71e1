# No schedule, for a handler that sets the rate.
_target_: medtrain.Unscheduled
