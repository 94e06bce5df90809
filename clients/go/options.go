package outboard

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"log"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"

	pb "outboard/pb/v1"
)

// Options says how to be let in by a worker.
type Options struct {
	// Token defaults to the content of OUTBOARD_TOKEN_FILE, or else OUTBOARD_TOKEN.
	Token string
	// TLS defaults to what the OUTBOARD_TLS variables say, or else to none. See LoadTLS.
	TLS *tls.Config
	// RetryFor is how long to keep retrying a worker that is unreachable or busy. Zero: 5 s.
	// Negative: never retry.
	RetryFor time.Duration
	// DialOptions are added to every connection, for interceptors and the like.
	DialOptions []grpc.DialOption
	// OnWarning gets what a worker wants its user to know, such as rows that a data set leaves
	// out. By default that goes to the standard logger.
	OnWarning func(message string)
}

// LeaseOptions says what to ask of a lease. A zero value means the worker's setting.
type LeaseOptions struct {
	// TTL is how long the lease outlives a client that has died.
	TTL time.Duration
	// MaxBytes is the most that its handles may hold, as a size such as "4G".
	MaxBytes string
	// MaxPhysicalBytes is the resident set past which its process is killed.
	MaxPhysicalBytes string
	// MaxHandles is the most live handles.
	MaxHandles uint64
	// OnDrain is called once, on a goroutine of its own, when the worker begins to shut down.
	// The lease works for the time that it is given.
	OnDrain func(left time.Duration)
}

// LoadTLS reads PEM files. An empty ca means the public roots. Mutual TLS needs the other two.
func LoadTLS(ca, cert, key string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if (cert == "") != (key == "") {
		return nil, invalid("mutual TLS needs both a certificate and its key")
	}
	pem := map[string][]byte{}
	for _, path := range []string{ca, cert, key} {
		if path == "" {
			continue
		}
		var err error
		if pem[path], err = readText(path); err != nil {
			return nil, err
		}
	}
	if ca != "" {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem[ca]) {
			return nil, invalid("%s holds no PEM certificate", ca)
		}
	}
	if cert != "" {
		pair, err := tls.X509KeyPair(pem[cert], pem[key])
		if err != nil {
			return nil, invalid("cannot use %s with %s: %v", cert, key, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

// completed fills in what the caller left out.
func (o Options) completed() (Options, error) {
	var err error
	if o.RetryFor == 0 {
		o.RetryFor = millis(pb.Default_ClientPolicy_RetryForMs)
	}
	if o.OnWarning == nil {
		o.OnWarning = func(message string) { log.Printf("outboard: %q", message) }
	}
	if o.Token == "" {
		if o.Token, err = tokenFromEnvironment(); err != nil {
			return o, err
		}
	}
	o.Token = strings.TrimSpace(o.Token)
	if strings.IndexFunc(o.Token, func(r rune) bool { return r < ' ' || r > '~' }) >= 0 {
		return o, invalid("a token must be one line of ASCII text")
	}
	if o.TLS == nil {
		o.TLS, err = tlsFromEnvironment()
	}
	return o, err
}

func tokenFromEnvironment() (string, error) {
	path := os.Getenv("OUTBOARD_TOKEN_FILE")
	if path == "" {
		return os.Getenv("OUTBOARD_TOKEN"), nil
	}
	content, err := readText(path)
	return string(content), err
}

func tlsFromEnvironment() (*tls.Config, error) {
	ca := os.Getenv("OUTBOARD_TLS_CA")
	cert, key := os.Getenv("OUTBOARD_TLS_CLIENT_CERT"), os.Getenv("OUTBOARD_TLS_CLIENT_KEY")
	// Only a clear no means plaintext, so that a misspelt yes cannot expose the token.
	switch strings.ToLower(strings.TrimSpace(os.Getenv("OUTBOARD_TLS"))) {
	case "", "0", "false", "no", "off":
		if ca+cert+key == "" {
			return nil, nil
		}
	}
	return LoadTLS(ca, cert, key)
}

// readText drops the byte-order mark that some editors write.
func readText(path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, invalid("cannot read the file: %v", err)
	}
	return bytes.TrimPrefix(content, []byte("\ufeff")), nil
}
