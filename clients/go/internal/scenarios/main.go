// Scenarios is Go's column of tests/languages/scenarios. program.py has its protocol.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"

	"outboard"
)

var (
	ctx    = context.Background()
	input  = bufio.NewScanner(os.Stdin)
	output = json.NewEncoder(os.Stdout)
)

type (
	result = map[string]any
	list   = []any
)

// stage is one run of one scenario.
type stage struct {
	setup   map[string]string
	name    string
	workers []*outboard.Worker
}

func main() {
	for input.Scan() {
		s := &stage{}
		check(json.Unmarshal(input.Bytes(), &s.setup))
		s.name = s.setup["name"]
		check(output.Encode(s.run()))
	}
}

func (s *stage) run() (answer result) {
	defer func() {
		if failure := recover(); failure != nil {
			answer = result{"error": fmt.Sprintf("%v\n%s", failure, debug.Stack())}
		}
		for _, worker := range s.workers {
			worker.Close()
		}
	}()
	return result{"result": scenarios[s.setup["scenario"]](s)}
}

func (s *stage) connect(worker string) *outboard.Worker {
	return s.connectWith(worker, outboard.Options{})
}

func (s *stage) connectWith(worker string, options outboard.Options) *outboard.Worker {
	s.workers = append(s.workers, must(outboard.Connect(s.setup[worker], options)))
	return s.workers[len(s.workers)-1]
}

func (s *stage) lease(worker string) *outboard.Lease { return open(s.connect(worker)) }
func (s *stage) file(name string) string             { return filepath.Join(s.setup["files"], name) }
func (s *stage) out(name string) string              { return filepath.Join(s.setup["out"], name) }

func (s *stage) ask(action string, pid int) {
	check(output.Encode(result{"ask": action, "pid": pid}))
	input.Scan()
}

func open(worker *outboard.Worker) *outboard.Lease {
	return must(worker.OpenLease(ctx, outboard.LeaseOptions{}))
}

// reason says why a call failed, or "" if it did not.
func reason(err error) outboard.Reason {
	var failure *outboard.Error
	if errors.As(err, &failure) {
		return failure.Reason
	}
	check(err)
	return ""
}

func reasonOf[T any](_ T, err error) outboard.Reason { return reason(err) }

func only(outputs outboard.Outputs, err error) []float32 {
	return must(outboard.Values[float32](must(outputs, err).Only()))
}

// each gives JSON an empty list, and never null.
func each[A, B any](values []A, convert func(A) B) []B {
	converted := []B{}
	for _, value := range values {
		converted = append(converted, convert(value))
	}
	return converted
}

func repeat[T any](values []T, times int) (repeated []T) {
	for i := 0; i < times; i++ {
		repeated = append(repeated, values...)
	}
	return repeated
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
