package outboard

import (
	"bytes"
	"encoding/binary"

	pb "outboard/pb/v1"
)

// Element is a type of element that both Go and a Tensor have. For the others, such as bfloat16,
// set and read a Tensor's Dtype and Data.
type Element interface {
	bool | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 |
		float32 | float64 | complex64 | complex128 | string
}

// NewTensor copies values, in row-major order, into a tensor. With no shape it is a vector.
// The worker refuses a shape that does not fit them.
func NewTensor[T Element](values []T, shape ...int64) *pb.Tensor {
	if len(shape) == 0 {
		shape = []int64{int64(len(values))}
	}
	var data bytes.Buffer // Writing to it cannot fail.
	if texts, ok := any(values).([]string); ok {
		for _, text := range texts {
			_ = binary.Write(&data, binary.LittleEndian, uint32(len(text)))
			data.WriteString(text)
		}
	} else {
		_ = binary.Write(&data, binary.LittleEndian, values)
	}
	return &pb.Tensor{Dtype: dataType[T](), Shape: shape, Data: data.Bytes()}
}

// Scalar makes a tensor with no dimensions.
func Scalar[T Element](value T) *pb.Tensor {
	tensor := NewTensor([]T{value})
	tensor.Shape = nil
	return tensor
}

// Named sets a tensor's name, which picks a model's input, and returns the tensor.
func Named(name string, tensor *pb.Tensor) *pb.Tensor {
	tensor.Name = name
	return tensor
}

// Elements returns a copy of the elements of a tensor by value, which must be of type T.
func Elements[T Element](tensor *pb.Tensor) ([]T, error) {
	if tensor.GetHandle() != nil {
		return nil, invalid("the tensor is in the worker; fetch it first")
	}
	if tensor.GetDtype() != dataType[T]() {
		return nil, invalid("the tensor is %v, not %v", tensor.GetDtype(), dataType[T]())
	}
	if tensor.Dtype == pb.DataType_DATA_TYPE_STRING {
		texts, err := splitStrings(tensor.Data)
		return any(texts).([]T), err
	}
	size := binary.Size(new(T))
	if len(tensor.Data)%size != 0 {
		return nil, invalid("the tensor's data ends in the middle of an element")
	}
	values := make([]T, len(tensor.Data)/size)
	return values, binary.Read(bytes.NewReader(tensor.Data), binary.LittleEndian, values)
}

func splitStrings(data []byte) ([]string, error) {
	texts := []string{}
	for len(data) > 0 {
		if len(data) < 4 || uint64(binary.LittleEndian.Uint32(data)) > uint64(len(data)-4) {
			return nil, invalid("the tensor's data ends in the middle of an element")
		}
		end := 4 + int(binary.LittleEndian.Uint32(data))
		texts, data = append(texts, string(data[4:end])), data[end:]
	}
	return texts, nil
}

func dataType[T Element]() pb.DataType {
	switch any(*new(T)).(type) {
	case bool:
		return pb.DataType_DATA_TYPE_BOOL
	case int8:
		return pb.DataType_DATA_TYPE_INT8
	case int16:
		return pb.DataType_DATA_TYPE_INT16
	case int32:
		return pb.DataType_DATA_TYPE_INT32
	case int64:
		return pb.DataType_DATA_TYPE_INT64
	case uint8:
		return pb.DataType_DATA_TYPE_UINT8
	case uint16:
		return pb.DataType_DATA_TYPE_UINT16
	case uint32:
		return pb.DataType_DATA_TYPE_UINT32
	case uint64:
		return pb.DataType_DATA_TYPE_UINT64
	case float32:
		return pb.DataType_DATA_TYPE_FLOAT32
	case float64:
		return pb.DataType_DATA_TYPE_FLOAT64
	case complex64:
		return pb.DataType_DATA_TYPE_COMPLEX64
	case complex128:
		return pb.DataType_DATA_TYPE_COMPLEX128
	default:
		return pb.DataType_DATA_TYPE_STRING
	}
}
