// Puppet does what tests/languages/puppet.py tells it to, through the library's public interface.
package main

import (
	"bufio"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"outboard"
	_ "outboard/pb/caffe/v1"
	_ "outboard/pb/pytorch/v1"
	_ "outboard/pb/tflite/v1"
	pb "outboard/pb/v1"
)

var (
	input     = bufio.NewReader(os.Stdin)
	settings  map[string]string
	worker    *outboard.Worker
	lease     *outboard.Lease
	resources = map[string]*outboard.Resource{}
	drains    atomic.Value
)

func main() { obey(context.Background(), nil) }

// obey answers commands until the scope is left.
func obey(ctx context.Context, scope *outboard.Scope) {
	for {
		line, _ := input.ReadString('\n')
		words := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		if line == "" || words[0] == "leave" {
			return
		}
		fmt.Println(strings.Join(answer(ctx, scope, words[0], words[1:]), "\t"))
	}
}

func answer(ctx context.Context, scope *outboard.Scope, command string, args []string) (reply []string) {
	defer func() {
		var failure *outboard.Error
		switch err, _ := recover().(error); {
		case errors.As(err, &failure) && errors.Is(err, failure.Reason):
			reply = []string{
				string(failure.Reason), fmt.Sprint(errors.Is(err, outboard.ErrLeaseLost)),
				fmt.Sprint(int(status.Code(err))), failure.RequestID, failure.Metadata["step"], failure.Message,
			}
		case err != nil:
			reply = []string{"NATIVE", "false", "0", "", "", err.Error()}
		}
	}()
	if settings["timeout"] != "" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, milliseconds("timeout"))
		defer cancel()
	}
	if id := settings["request_id"]; id != "" {
		ctx = outboard.WithRequestID(ctx, id)
	}
	return append([]string{"ok"}, run(ctx, scope, command, args)...)
}

func run(ctx context.Context, scope *outboard.Scope, command string, args []string) (results []string) {
	switch command {
	case "connect":
		connect(args[0], args[1:])
	case "disconnect":
		worker.Close()
	case "open":
		drains.Store("")
		lease = must(worker.OpenLease(ctx, outboard.LeaseOptions{
			TTL:      milliseconds("ttl"),
			MaxBytes: settings["max_bytes"],
			OnDrain:  func(left time.Duration) { drains.Store(fmt.Sprint(drains.Load(), " ", left.Milliseconds())) },
		}))
	case "close":
		lease.Close()
	case "is_open":
		return []string{fmt.Sprint(lease.Err() == nil)}
	case "drains":
		return strings.Fields(drains.Load().(string))
	case "call":
		return []string{call(ctx, lease, args)}
	case "unleased":
		return []string{call(ctx, worker, args)}
	case "cancel":
		ctx, cancel := context.WithCancel(ctx)
		time.AfterFunc(200*time.Millisecond, cancel)
		return []string{call(ctx, lease, args)}
	case "burst":
		results = make([]string, must(strconv.Atoi(args[2])))
		var calls sync.WaitGroup
		for i := range results {
			calls.Add(1)
			go func(i int) { defer calls.Done(); results[i] = call(ctx, lease, args) }(i)
		}
		calls.Wait()
	case "stream":
		return stream(ctx, args, 0)
	case "converse":
		return stream(ctx, args, must(strconv.Atoi(args[2])))
	case "own":
		return hold(lease.Own(ctx, decode(args[0], &pb.Handle{})))
	case "upload":
		return hold(must(lease.Upload(ctx, decode(args[0], &pb.Tensor{}))))
	case "upload_file":
		return hold(must(lease.UploadFile(ctx, args[0])))
	case "read":
		return []string{encode(must(resources[args[0]].Read(ctx)))}
	case "fetch":
		return []string{encode(must(lease.Fetch(ctx, decode(args[0], &pb.Tensor{}))))}
	case "save":
		check(lease.Save(ctx, decode(args[0], &pb.File{}), args[1]))
	case "retain":
		return []string{fmt.Sprint(resources[args[0]].Retain().References())}
	case "release":
		resources[args[0]].Release()
		return []string{fmt.Sprint(resources[args[0]].References())}
	case "deallocate":
		check(resources[args[0]].Deallocate(ctx))
	case "enter":
		ctx, inner := outboard.WithScope(ctx)
		defer inner.Close()
		fmt.Println("ok")
		obey(ctx, inner)
	case "keep":
		scope.Keep(resources[args[0]])
	case "infer":
		for _, output := range must(worker.Infer(ctx, args[0], args[1], decode(args[2], &pb.Tensor{}))) {
			results = append(results, encode(output))
		}
	case "reverse":
		return []string{encode(reversers[args[0]](decode(args[1], &pb.Tensor{})))}
	default:
		panic(errors.New("no such command"))
	}
	return results
}

func connect(address string, pairs []string) {
	settings = map[string]string{}
	for _, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		settings[key] = value
	}
	options := outboard.Options{Token: settings["token"], RetryFor: milliseconds("retry_for")}
	if settings["ca"] != "" {
		options.TLS = must(outboard.LoadTLS(settings["ca"], settings["cert"], settings["key"]))
	}
	worker = must(outboard.Connect(address, options))
}

// messages returns the path, the request and an empty response for a method's name and a request.
func messages(args []string) (string, proto.Message, proto.Message) {
	found := must(protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(args[0])))
	method := found.(protoreflect.MethodDescriptor)
	empty := func(kind protoreflect.MessageDescriptor) proto.Message {
		return must(protoregistry.GlobalTypes.FindMessageByName(kind.FullName())).New().Interface()
	}
	path := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
	return path, decode(args[1], empty(method.Input())), empty(method.Output())
}

func call(ctx context.Context, through grpc.ClientConnInterface, args []string) string {
	path, request, reply := messages(args)
	before := encode(request)
	check(through.Invoke(ctx, path, request, reply))
	if encode(request) != before {
		panic(errors.New("the call changed its request"))
	}
	return encode(reply)
}

func stream(ctx context.Context, args []string, requests int) (replies []string) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	path, request, reply := messages(args)
	call := must(lease.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: requests > 0}, path))
	for i := 0; i == 0 || i < requests; i++ {
		check(call.SendMsg(request))
	}
	check(call.CloseSend())
	for len(replies) < must(strconv.Atoi(args[2])) {
		err := call.RecvMsg(reply)
		if err == io.EOF {
			break
		}
		check(err)
		if replies = append(replies, encode(reply)); len(args) > 2+len(replies) {
			nested := strings.Split(args[2+len(replies)], " ")
			run(ctx, nil, nested[0], nested[1:])
		}
	}
	return replies
}

var reversers = map[string]func(*pb.Tensor) *pb.Tensor{
	"bool": reverse[bool], "int8": reverse[int8], "int16": reverse[int16], "int32": reverse[int32],
	"int64": reverse[int64], "uint8": reverse[uint8], "uint16": reverse[uint16],
	"uint32": reverse[uint32], "uint64": reverse[uint64], "float32": reverse[float32],
	"float64": reverse[float64], "complex64": reverse[complex64], "complex128": reverse[complex128],
	"string": reverse[string],
}

func reverse[T outboard.Element](tensor *pb.Tensor) *pb.Tensor {
	values := must(outboard.Elements[T](tensor))
	for i, j := 0, len(values)-1; i < j; i, j = i+1, j-1 {
		values[i], values[j] = values[j], values[i]
	}
	if len(tensor.Shape) == 0 {
		return outboard.Named("reversed", outboard.Scalar(values[0]))
	}
	return outboard.Named("reversed", outboard.NewTensor(values, tensor.Shape...))
}

func hold(resource *outboard.Resource) []string {
	id := fmt.Sprint(resource.Handle().GetId())
	resources[id] = resource
	return []string{id}
}

func milliseconds(setting string) time.Duration {
	count, _ := strconv.Atoi(settings[setting])
	return time.Duration(count) * time.Millisecond
}

func decode[M proto.Message](text string, message M) M {
	check(proto.Unmarshal(must(base64.StdEncoding.DecodeString(text)), message))
	return message
}

func encode(message proto.Message) string {
	options := proto.MarshalOptions{Deterministic: true}
	return base64.StdEncoding.EncodeToString(must(options.Marshal(message)))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
