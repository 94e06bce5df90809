package outboard

import "math"

// Float gives an option for which zero is a value of its own, as in AdamW{WeightDecay: Float(0)}.
func Float(value float64) *float64 { return &value }

// Int is like Float.
func Int(value int) *int { return &value }

// Bool gives an option that is not false by default, as in FitOptions{Shuffle: Bool(false)}.
func Bool(value bool) *bool { return &value }

// Zero says zero itself in an option that is a plain float64, where 0 means the default, as in a
// ParameterGroup's SGD{LR: Zero}. It is the negative zero, so it equals 0.
var Zero = math.Copysign(0, -1)

// explicit keeps a zero from meaning the default.
func explicit(value float64) float64 {
	if value == 0 {
		return Zero
	}
	return value
}
