// Package outboard tunes, serves and inspects PyTorch, TensorFlow, TFLite and Caffe models in
// Outboard's workers, outside this process.
//
// A Worker reaches what outlasts its clients: published models, data sets and jobs.
//
//	worker, err := outboard.Connect("127.0.0.1:7701", outboard.Options{})
//	answers, err := worker.Published("router").Classify(ctx, []string{"Where is my refund?"})
//
// A Lease is a process of this client's own, with the models, optimizers and tensors made in it.
// Each of those lasts until its Release, the Close of its Scope, or the end of the lease.
//
//	lease, err := worker.OpenLease(ctx, outboard.LeaseOptions{})
//	model, err := lease.PyTorch().Load(ctx, "net.bundle", outboard.TorchLoadOptions{})
//	outputs, err := model.Run(ctx, [][]float32{{1, 2}})
//
// In a struct of options, a zero field means the worker's default. Where zero is another value, the
// field is a pointer: see Float, Int, Bool and Zero.
//
// A failed call returns an *Error, which errors.Is matches with its Reason.
//
// A Worker and a Lease are both a grpc.ClientConnInterface, so for an RPC that has no method here,
// the generated clients in pb/ take either.
//
// Everything is safe for concurrent use, except for an edit of a CaffeMessage.
package outboard
