package outboard

import (
	"fmt"
	"sort"

	pb "outboard/pb/v1"
)

// Array is a tensor in this process, with an exact type. Models return these. As an input it is
// sent as it is, where plain Go values are converted to the model's type.
type Array struct {
	DType DataType
	// Shape is empty for a scalar.
	Shape []int64
	// Data holds the elements, little-endian, in row-major order. Each string is a four-byte
	// length followed by its bytes.
	Data []byte
}

// NewArray copies values, in row-major order, into an array. With no shape it is a vector.
func NewArray[T Element](values []T, shape ...int64) *Array {
	return arrayOf(NewTensor(values, shape...))
}

// Values returns a copy of an array's elements, which must be of type T, in row-major order.
func Values[T Element](array *Array) ([]T, error) {
	if array == nil {
		return nil, errNoArray
	}
	if wanted := decodeEnum[DataType](dataType[T]()); array.DType != wanted {
		return nil, invalid("the array holds %s, not %s", array.DType, wanted)
	}
	return Elements[T](&pb.Tensor{Dtype: dataType[T](), Data: array.Data})
}

// Rows is like Values, with a slice for each index of the first axis.
func Rows[T Element](array *Array) ([][]T, error) {
	values, err := Values[T](array)
	if err != nil {
		return nil, err
	}
	if len(array.Shape) == 0 {
		return nil, invalid("a scalar has no rows")
	}
	rows := make([][]T, array.Shape[0])
	for i := range rows {
		width := len(values) / len(rows)
		rows[i] = values[i*width : (i+1)*width : (i+1)*width]
	}
	return rows, nil
}

// String gives the type and the shape, as in "float32[3 4]".
func (a *Array) String() string { return fmt.Sprintf("%s%v", a.DType, a.Shape) }

var errNoArray = invalid("the array is nil; check the output's name, or that there is only one")

// Outputs holds a model's outputs by name.
type Outputs map[string]*Array

// Only returns the output of a model that has one, and else nil.
func (o Outputs) Only() *Array {
	if len(o) != 1 {
		return nil
	}
	return o[sortedKeys(o)[0]]
}

func arrayOf(tensor *pb.Tensor) *Array {
	return &Array{decodeEnum[DataType](tensor.Dtype), tensor.Shape, tensor.Data}
}

func sortedKeys[V any](entries map[string]V) []string {
	keys := make([]string, 0, len(entries))
	for key := range entries {
		keys = append(keys, key)
	}
	sort.Strings(keys)
	return keys
}
