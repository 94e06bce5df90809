// Ticketrouter tunes a text classifier on a CSV with the columns "body" and "team", and then answers
// each POST of a ticket with its team. Arguments: the worker's address, the CSV, the base model, and
// a port.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"

	"outboard"
)

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: ticketrouter ADDRESS CSV MODEL PORT")
	}
	worker, err := outboard.Connect(os.Args[1], outboard.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if err := tune(context.Background(), worker.PyTorch(), os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[4])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening on port", listener.Addr().(*net.TCPAddr).Port)
	log.Fatal(http.Serve(listener, route(worker.Published("router"))))
}

func tune(ctx context.Context, jobs outboard.PyTorchJobs, csv, model string) error {
	data, err := jobs.Dataset(ctx, csv, outboard.DatasetOptions{Text: "body", Label: "team"})
	if err != nil {
		return err
	}
	// The name makes this safe to run again: a restart finds the same job, wherever it has got to.
	job, err := jobs.Submit(ctx, "router-"+data.ID, outboard.JobOptions{
		Model: model, Data: data, Task: "text-classification", Epochs: 3, Publish: "router",
	})
	if err != nil {
		return err
	}
	_, err = job.Watch(ctx, func(status outboard.JobStatus) error {
		fmt.Printf("%s: step %d of %d\n", status.State, status.Step, status.Steps)
		return status.Err()
	})
	return err
}

func route(router *outboard.Published) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ticket, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		answers, err := router.Classify(r.Context(), []string{string(ticket)})
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		fmt.Fprintln(w, answers[0].Label)
	}
}
