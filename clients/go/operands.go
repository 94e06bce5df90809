package outboard

import (
	"bytes"
	"encoding/binary"
	"math"
	"reflect"
	"sort"

	pb "outboard/pb/v1"
)

// Inputs gives a model's inputs by name. Any other map with string keys does too, and a model with
// one input also takes it alone. Each is one of:
//
//   - numbers, bools or strings, alone or in slices or arrays nested to any depth. The worker
//     converts them to the model's type, and refuses what does not fit. A []byte is one string,
//     such as a picture's file;
//   - an *Array, which must have the model's type;
//   - a *Tensor of the same lease.
type Inputs map[string]any

// Examples are inputs, and the targets that go with them.
type Examples struct {
	// Inputs is whatever Run takes.
	Inputs any
	// Target is nil for a model that computes its own loss.
	Target any
}

func (e Examples) tensors() (inputs []*pb.Tensor, target *pb.Tensor, err error) {
	if inputs, err = operands(e.Inputs); err == nil && e.Target != nil {
		target, err = operand(e.Target)
	}
	return inputs, target, err
}

// operands returns a model's inputs, given by name or alone.
func operands(inputs any) ([]*pb.Tensor, error) {
	named := reflect.ValueOf(inputs)
	if named.Kind() != reflect.Map || named.Type().Key().Kind() != reflect.String {
		return positional([]any{inputs})
	}
	var tensors []*pb.Tensor
	for entry := named.MapRange(); entry.Next(); {
		tensor, err := operand(entry.Value().Interface())
		if failure, ok := err.(*Error); ok {
			return nil, invalid("%s: %s", entry.Key(), failure.Message)
		}
		tensors = append(tensors, Named(entry.Key().String(), tensor))
	}
	sort.Slice(tensors, func(i, j int) bool { return tensors[i].Name < tensors[j].Name })
	return tensors, nil
}

func positional(values []any) (tensors []*pb.Tensor, err error) {
	tensors = make([]*pb.Tensor, len(values))
	for i, value := range values {
		if tensors[i], err = operand(value); err != nil {
			return nil, err
		}
	}
	return tensors, nil
}

func operand(value any) (*pb.Tensor, error) {
	if isNil(reflect.ValueOf(value)) {
		return nil, invalid("expected an array, not nil")
	}
	switch value := value.(type) {
	case *Tensor:
		return value.Resource.Tensor(), nil
	case *Resource:
		return value.Tensor(), nil
	case Array:
		return operand(&value)
	case *Array:
		dtype, err := encodeEnum[pb.DataType](value.DType)
		return &pb.Tensor{Dtype: dtype, Shape: value.Shape, Data: value.Data}, err
	}
	return flatten(reflect.ValueOf(value))
}

var dataTypeOfKind = map[reflect.Kind]pb.DataType{
	reflect.Bool: dataType[bool](), reflect.String: dataType[string](),
	reflect.Int8: dataType[int8](), reflect.Uint8: dataType[uint8](),
	reflect.Int16: dataType[int16](), reflect.Uint16: dataType[uint16](),
	reflect.Int32: dataType[int32](), reflect.Uint32: dataType[uint32](),
	reflect.Int64: dataType[int64](), reflect.Uint64: dataType[uint64](),
	reflect.Int: dataType[int64](), reflect.Uint: dataType[uint64](),
	reflect.Float32: dataType[float32](), reflect.Float64: dataType[float64](),
	reflect.Complex64: dataType[complex64](), reflect.Complex128: dataType[complex128](),
}

// maxRank is NumPy's. It also ends the walk through a slice that holds itself.
const maxRank = 64

// flatten makes a tensor of nested slices, in their own width, for the worker to convert.
func flatten(nested reflect.Value) (*pb.Tensor, error) {
	shape, first := measure(nested)
	dtype, err := elementType(first)
	if err != nil {
		return nil, err
	}
	writer := flattener{dtype: dtype}
	if err = writer.write(nested, shape); err == errMixedNumbers {
		writer = flattener{dtype: dataType[float64]()}
		err = writer.write(nested, shape)
	}
	tensor := &pb.Tensor{Dtype: writer.dtype, Shape: shape, Data: writer.data.Bytes(), Convert: true}
	return tensor, err
}

// measure follows the first element down. Below an empty slice, it follows the type.
func measure(value reflect.Value) (shape []int64, first reflect.Value) {
	for isAxis(value) && len(shape) < maxRank {
		shape = append(shape, int64(value.Len()))
		switch element := value.Type().Elem(); {
		case value.Len() > 0:
			value = concrete(value.Index(0))
		case element.Kind() == reflect.Interface:
			value = reflect.ValueOf(0.0)
		default:
			value = reflect.Zero(element)
		}
	}
	return shape, value
}

func elementType(value reflect.Value) (pb.DataType, error) {
	if !value.IsValid() {
		return 0, invalid(`an array cannot hold nil; a missing value is NaN or ""`)
	}
	if isBytes(value) {
		return dataType[string](), nil
	}
	if dtype, ok := dataTypeOfKind[value.Kind()]; ok {
		return dtype, nil
	}
	return 0, invalid("an array holds numbers, bools or strings, not %s", value.Type())
}

var (
	errRagged       = invalid("the array is ragged; give every row the same length")
	errMixedNumbers = invalid("the array mixes types of number")
)

type flattener struct {
	dtype pb.DataType
	data  bytes.Buffer // Writing to it cannot fail.
}

func (f *flattener) write(value reflect.Value, shape []int64) error {
	if isAxis(value) != (len(shape) > 0) || len(shape) > 0 && int64(value.Len()) != shape[0] {
		return errRagged
	}
	if len(shape) == 0 {
		return f.writeElement(value)
	}
	element := value.Type().Elem().Kind()
	hasFixedSize := element != reflect.Int && element != reflect.Uint && element != reflect.String
	if len(shape) == 1 && hasFixedSize && dataTypeOfKind[element] == f.dtype {
		return binary.Write(&f.data, binary.LittleEndian, value.Interface())
	}
	for i := 0; i < value.Len(); i++ {
		if err := f.write(concrete(value.Index(i)), shape[1:]); err != nil {
			return err
		}
	}
	return nil
}

func (f *flattener) writeElement(value reflect.Value) error {
	dtype, err := elementType(value)
	isReal := value.CanInt() || value.CanUint() || value.CanFloat()
	var scratch [8]byte
	switch {
	case err != nil:
		return err
	case isReal && f.dtype == dataType[float64]():
		bits := math.Float64bits(value.Convert(reflect.TypeOf(0.0)).Float())
		f.data.Write(binary.LittleEndian.AppendUint64(scratch[:0], bits))
	case dtype != f.dtype && isReal && f.dtype != dataType[string]():
		return errMixedNumbers
	case dtype != f.dtype:
		return invalid("the array mixes %s with another type", value.Type())
	case dtype == dataType[string]():
		f.data.Write(binary.LittleEndian.AppendUint32(scratch[:0], uint32(value.Len())))
		if isBytes(value) {
			f.data.Write(value.Bytes())
		} else {
			f.data.WriteString(value.String())
		}
	case value.Kind() == reflect.Int:
		f.data.Write(binary.LittleEndian.AppendUint64(scratch[:0], uint64(value.Int())))
	case value.Kind() == reflect.Uint:
		f.data.Write(binary.LittleEndian.AppendUint64(scratch[:0], value.Uint()))
	default:
		return binary.Write(&f.data, binary.LittleEndian, value.Interface())
	}
	return nil
}

func isAxis(value reflect.Value) bool {
	return value.Kind() == reflect.Array || value.Kind() == reflect.Slice && !isBytes(value)
}

func isBytes(value reflect.Value) bool {
	return value.Kind() == reflect.Slice && value.Type().Elem().Kind() == reflect.Uint8
}

// concrete looks inside an element of a []any.
func concrete(value reflect.Value) reflect.Value {
	if value.Kind() == reflect.Interface {
		return value.Elem()
	}
	return value
}
