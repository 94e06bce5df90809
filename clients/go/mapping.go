package outboard

// This file copies between messages and the structs of types.go, by their `pb` tags.

import (
	"fmt"
	"math"
	"os"
	"reflect"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pytorchv1 "outboard/pb/pytorch/v1"
	tflitev1 "outboard/pb/tflite/v1"
	pb "outboard/pb/v1"
)

// encode sets the fields of a message for which the options are not zero.
func encode(options any, into proto.Message) error {
	return encodeMessage(reflect.ValueOf(options), into.ProtoReflect())
}

func encodeMessage(from reflect.Value, into protoreflect.Message) (err error) {
	if isNil(from) {
		return invalid("expected %s, not nil", into.Descriptor().Name())
	}
	given := from.Interface()
	switch into := into.Interface().(type) {
	case *pb.Tensor:
		tensor, err := operand(given)
		if err == nil {
			proto.Merge(into, tensor)
		}
		return err
	case *pb.Sample:
		into.Inputs, err = operands(given)
		return err
	case *pb.File:
		content, err := os.ReadFile(from.String())
		into.Source = &pb.File_Content{Content: content}
		return err
	case *pytorchv1.DataSet:
		into.Inputs, into.Target, err = given.(Examples).tensors()
		return err
	case *pytorchv1.Tuple:
		return encodeTuple(given.([]float64), into)
	case *pb.Shape, *tflitev1.Rules: // Each is only a list.
		list := into.ProtoReflect()
		return encodeField(from, list, list.Descriptor().Fields().Get(0))
	}
	if kind := kindOf(given); kind != "" {
		into = into.Mutable(fieldNamed(into, kind)).Message()
	}
	from = reflect.Indirect(reflect.ValueOf(given))
	for i := 0; i < from.NumField(); i++ {
		declared, value := from.Type().Field(i), from.Field(i)
		if declared.Tag == "" || isUnset(value) {
			continue
		}
		owner, path := into, strings.Split(declared.Tag.Get("pb"), ".")
		for ; len(path) > 1; path = path[1:] {
			owner = owner.Mutable(fieldNamed(owner, path[0])).Message()
		}
		if err := encodeField(value, owner, fieldNamed(owner, path[0])); err != nil {
			return err
		}
	}
	return nil
}

// kindOf names the field of a oneof that a struct stands for, if it does.
func kindOf(options any) string {
	switch options := options.(type) {
	case OptimizerOptions:
		return options.optimizerKind()
	case Scheduler:
		return options.schedulerKind()
	case Layer:
		return options.layerKind()
	}
	return ""
}

func encodeField(
	from reflect.Value, owner protoreflect.Message, field protoreflect.FieldDescriptor,
) error {
	if oneof := field.ContainingOneof(); oneof != nil {
		if other := owner.WhichOneof(oneof); other != nil && other != field {
			return invalid("give %s or %s, not both", other.Name(), field.Name())
		}
	}
	switch {
	case field.IsMap(): // In options, each is from strings to messages.
		entries := owner.Mutable(field).Map()
		for _, key := range from.MapKeys() {
			entry := entries.Mutable(protoreflect.ValueOfString(key.String()).MapKey())
			if err := encodeMessage(from.MapIndex(key), entry.Message()); err != nil {
				return err
			}
		}
	case field.IsList():
		list := owner.Mutable(field).List()
		for i := 0; i < from.Len(); i++ {
			element, err := encodeValue(from.Index(i), field, list.NewElement())
			if err != nil {
				return err
			}
			list.Append(element)
		}
	case field.Message() != nil:
		return encodeMessage(from, owner.Mutable(field).Message())
	default:
		value, err := encodeValue(from, field, owner.NewField(field))
		if err != nil {
			return err
		}
		owner.Set(field, value)
	}
	return nil
}

// encodeValue returns one value for a field, of the same type as the empty one.
func encodeValue(
	from reflect.Value, field protoreflect.FieldDescriptor, empty protoreflect.Value,
) (protoreflect.Value, error) {
	if field.Message() != nil {
		return empty, encodeMessage(from, empty.Message())
	}
	if data, ok := from.Interface().(*Dataset); ok {
		return protoreflect.ValueOfString(data.ID), nil
	}
	from = reflect.Indirect(from)
	if field.Enum() != nil {
		number, err := enumNumber(field.Enum(), from.String())
		return protoreflect.ValueOfEnum(number), err
	}
	to := reflect.New(reflect.TypeOf(empty.Interface())).Elem()
	if from.CanInt() {
		number := from.Int()
		if to.CanInt() && to.OverflowInt(number) ||
			to.CanUint() && (number < 0 || to.OverflowUint(uint64(number))) {
			return empty, invalid("%s cannot be %d", field.Name(), number)
		}
	}
	if !isZeroFloat(from) { // Zero's sign stays here.
		to.Set(from.Convert(to.Type()))
	}
	return protoreflect.ValueOf(to.Interface()), nil
}

// encodeTuple leaves out a NaN, which is how decoding shows a number that has no fixed default.
func encodeTuple(numbers []float64, into *pytorchv1.Tuple) error {
	if len(numbers) != 2 && len(numbers) != 3 {
		return invalid("expected two or three numbers, not %v", numbers)
	}
	fields := []**float64{&into.First, &into.Second, &into.Third}
	for i, number := range numbers {
		if !math.IsNaN(number) {
			*fields[i] = Float(number)
		}
	}
	return nil
}

// decode returns a message as a result. A nil message gives the zero value.
func decode[T any](message proto.Message) (result T) {
	if from := message.ProtoReflect(); from.IsValid() {
		decodeMessage(from, reflect.ValueOf(&result).Elem())
	}
	return result
}

func decodeEach[T any, M proto.Message](messages []M) []T {
	return convertEach(messages, func(message M) T { return decode[T](message) })
}

func decodeMessage(from protoreflect.Message, into reflect.Value) {
	switch from := from.Interface().(type) {
	case *durationpb.Duration:
		into.SetInt(int64(from.AsDuration()))
		return
	case *timestamppb.Timestamp:
		*into.Addr().Interface().(*time.Time) = from.AsTime()
		return
	case *pb.Shape:
		into.Set(reflect.ValueOf(from.Dims))
		return
	case *pytorchv1.Tuple:
		into.Set(reflect.ValueOf(decodeTuple(from)))
		return
	case *pytorchv1.OptimizerOptions:
		decodeOptimizer(from.ProtoReflect(), into)
		return
	}
	for i := 0; i < into.NumField(); i++ {
		tag := into.Type().Field(i).Tag.Get("pb")
		if tag == "" {
			continue
		}
		owner, path := from, strings.Split(tag, ".")
		for ; len(path) > 1; path = path[1:] {
			owner = owner.Get(fieldNamed(owner, path[0])).Message()
		}
		if field := fieldNamed(owner, path[0]); owner.Has(field) {
			decodeField(owner.Get(field), field, into.Field(i))
		}
	}
}

// decodeOptimizer leaves nil for a kind that only a newer worker has.
func decodeOptimizer(from protoreflect.Message, into reflect.Value) {
	if kind := from.WhichOneof(from.Descriptor().Oneofs().Get(0)); kind != nil {
		made := reflect.New(reflect.TypeOf(optimizerKinds[string(kind.Name())]).Elem())
		arguments := from.Get(kind).Message()
		decodeMessage(arguments, made.Elem())
		if options := made.Interface().(OptimizerOptions); arguments.Has(fieldNamed(arguments, "lr")) {
			options.SetLR(options.GetLR()) // So that a rate of zero is sent back as zero.
		}
		into.Set(made)
	}
}

func decodeTuple(from *pytorchv1.Tuple) []float64 {
	numbers := []*float64{from.First, from.Second}
	if from.Third != nil {
		numbers = append(numbers, from.Third)
	}
	return convertEach(numbers, func(number *float64) float64 {
		if number == nil {
			return math.NaN()
		}
		return *number
	})
}

func decodeField(from protoreflect.Value, field protoreflect.FieldDescriptor, into reflect.Value) {
	switch {
	case field.IsMap():
		into.Set(reflect.MakeMap(into.Type()))
		from.Map().Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
			entry := reflect.New(into.Type().Elem()).Elem()
			decodeValue(value, field.MapValue(), entry)
			into.SetMapIndex(reflect.ValueOf(key.Interface()).Convert(into.Type().Key()), entry)
			return true
		})
	case field.IsList():
		list := from.List()
		into.Set(reflect.MakeSlice(into.Type(), list.Len(), list.Len()))
		for i := 0; i < list.Len(); i++ {
			decodeValue(list.Get(i), field, into.Index(i))
		}
	default:
		decodeValue(from, field, into)
	}
}

func decodeValue(from protoreflect.Value, field protoreflect.FieldDescriptor, into reflect.Value) {
	if into.Kind() == reflect.Pointer {
		into.Set(reflect.New(into.Type().Elem()))
		into = into.Elem()
	}
	switch {
	case field.Message() != nil:
		decodeMessage(from.Message(), into)
	case field.Enum() != nil:
		into.SetString(enumWord(field.Enum(), from.Enum()))
	default:
		into.Set(reflect.ValueOf(from.Interface()).Convert(into.Type()))
	}
}

// enumWord gives "running" for JOB_STATE_RUNNING, and "" for an unspecified value.
func enumWord(enum protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	value := enum.Values().ByNumber(number)
	if value == nil { // Of a newer worker.
		return fmt.Sprint(number)
	}
	var prefix strings.Builder
	for _, letter := range enum.Name() {
		if unicode.IsUpper(letter) && prefix.Len() > 0 {
			prefix.WriteByte('_')
		}
		prefix.WriteRune(unicode.ToUpper(letter))
	}
	word := strings.TrimPrefix(string(value.Name()), prefix.String()+"_")
	return strings.ToLower(strings.TrimPrefix(word, "UNSPECIFIED"))
}

func enumNumber(enum protoreflect.EnumDescriptor, word string) (protoreflect.EnumNumber, error) {
	var words []string
	for i := 0; i < enum.Values().Len(); i++ {
		number := enum.Values().Get(i).Number()
		if each := enumWord(enum, number); each == word {
			return number, nil
		} else if each != "" {
			words = append(words, each)
		}
	}
	return 0, invalid("%q is no %s; use one of %s", word, enum.Name(), strings.Join(words, ", "))
}

type protoEnum interface {
	~int32
	protoreflect.Enum
}

func encodeEnum[E protoEnum, W ~string](word W) (E, error) {
	number, err := enumNumber(E(0).Descriptor(), string(word))
	return E(number), err
}

func decodeEnum[W ~string](value protoreflect.Enum) W {
	return W(enumWord(value.Descriptor(), value.Number()))
}

func fieldNamed(message protoreflect.Message, name string) protoreflect.FieldDescriptor {
	return message.Descriptor().Fields().ByName(protoreflect.Name(name))
}

// isUnset is IsZero, except that Zero is set, on which Go's releases disagree.
func isUnset(value reflect.Value) bool {
	if value.Kind() == reflect.Struct {
		for i := 0; i < value.NumField(); i++ {
			if !isUnset(value.Field(i)) {
				return false
			}
		}
		return true
	}
	if isZeroFloat(value) {
		return !math.Signbit(value.Float())
	}
	return value.IsZero()
}

func isZeroFloat(value reflect.Value) bool { return value.CanFloat() && value.Float() == 0 }

func isNil(value reflect.Value) bool {
	if value.Kind() == reflect.Interface {
		value = value.Elem()
	}
	return !value.IsValid() || value.Kind() == reflect.Pointer && value.IsNil()
}

// deepCopy copies a struct of numbers, pointers to them and slices of them.
func deepCopy[T any](original *T) *T {
	copied := *original
	for fields, i := reflect.ValueOf(&copied).Elem(), 0; i < fields.NumField(); i++ {
		switch field := fields.Field(i); {
		case field.IsZero():
		case field.Kind() == reflect.Pointer:
			target := reflect.New(field.Type().Elem())
			target.Elem().Set(field.Elem())
			field.Set(target)
		case field.Kind() == reflect.Slice:
			field.Set(reflect.AppendSlice(reflect.Zero(field.Type()), field))
		}
	}
	return &copied
}

func convertEach[A, B any](values []A, convert func(A) B) []B {
	converted := make([]B, len(values))
	for i, value := range values {
		converted[i] = convert(value)
	}
	return converted
}
