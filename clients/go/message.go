package outboard

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"reflect"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	caffev1 "outboard/pb/caffe/v1"
	pb "outboard/pb/v1"
)

// CaffeMessage is any Caffe message, which the worker reads and edits. It holds its own bytes and
// no handle, and an edit must not run at the same time as another use of it. A path names a field,
// as in "batch_norm_param.eps" or "param.0.lr_mult".
type CaffeMessage struct {
	lease    *Lease
	typeName string
	content  []byte // As a file would hold it, in the format that it came in.
}

// Message makes a message of a type such as "BatchNormParameter" from its text form, such as
// "eps: 0.001", or with no field set from "".
func (c Caffe) Message(ctx context.Context, typeName, text string) (*CaffeMessage, error) {
	return c.Parse(ctx, typeName, []byte(text))
}

// Parse makes one from its text, binary or JSON form. With no type, it is the net, solver, solver
// state or blob that the content fits.
func (c Caffe) Parse(ctx context.Context, typeName string, content []byte) (*CaffeMessage, error) {
	m := &CaffeMessage{c.lease, typeName, append([]byte(nil), content...)}
	fields, err := m.Read(ctx)
	if err != nil {
		return nil, err
	}
	m.typeName = fields.Type
	c.lease.worker.warn("a "+fields.Type, fields.Warnings)
	return m, nil
}

// Open reads a net, solver, solver state or mean file, in any format.
func (c Caffe) Open(ctx context.Context, path string) (*CaffeMessage, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return c.Parse(ctx, "", content)
}

// Blob makes a BlobProto, which saved is a mean file.
func (c Caffe) Blob(ctx context.Context, array any) (*CaffeMessage, error) {
	blob, err := operand(array)
	if err != nil {
		return nil, err
	}
	m := &CaffeMessage{lease: c.lease, typeName: "BlobProto"}
	reply, err := m.service().EncodeBlob(ctx, &caffev1.EncodeBlobRequest{Blob: blob})
	if err == nil {
		m.content, err = m.contentOf(ctx, reply.Message)
	}
	if err != nil {
		return nil, err
	}
	return m, nil
}

// Type returns such a name as "BatchNormParameter".
func (m *CaffeMessage) Type() string { return m.typeName }

// Copy returns a copy. It makes no call.
func (m *CaffeMessage) Copy() *CaffeMessage {
	copied := *m // The content is replaced, and never changed in place.
	return &copied
}

// Read returns the fields, the unknown fields, the size and the text form.
func (m *CaffeMessage) Read(ctx context.Context) (CaffeFields, error) { return m.ReadAt(ctx, "") }

// ReadAt is Read for the message at a path.
func (m *CaffeMessage) ReadAt(ctx context.Context, path string) (CaffeFields, error) {
	request := &caffev1.ReadMessageRequest{Message: m.document(), Path: path}
	reply, err := m.service().ReadMessage(ctx, request)
	return decode[CaffeFields](reply), err
}

// Get returns a field's value in text form, which is its default if it is absent.
func (m *CaffeMessage) Get(ctx context.Context, path string) (string, error) {
	field, err := m.field(ctx, path)
	return field.Value, err
}

// Has reports whether a field is set, even to its default.
func (m *CaffeMessage) Has(ctx context.Context, path string) (bool, error) {
	field, err := m.field(ctx, path)
	return field.Present, err
}

// Set sets a field to a number, a bool, a slice, or a string that is its value in text form.
func (m *CaffeMessage) Set(ctx context.Context, path string, value any) error {
	return m.edit(ctx, assignment(path, value))
}

// Clear makes fields absent, or with no paths, all of them.
func (m *CaffeMessage) Clear(ctx context.Context, paths ...string) error {
	mask := &fieldmaskpb.FieldMask{Paths: paths}
	return m.edit(ctx, &caffev1.Edit{Change: &caffev1.Edit_Clear{Clear: mask}})
}

// MergeFrom is protobuf's: present fields overwrite, and repeated ones append.
func (m *CaffeMessage) MergeFrom(ctx context.Context, other *CaffeMessage) error {
	return m.edit(ctx, &caffev1.Edit{Change: &caffev1.Edit_MergeFrom{MergeFrom: other.document()}})
}

// CopyFrom is protobuf's.
func (m *CaffeMessage) CopyFrom(ctx context.Context, other *CaffeMessage) error {
	return m.edit(ctx, &caffev1.Edit{Change: &caffev1.Edit_CopyFrom{CopyFrom: other.document()}})
}

// DiscardUnknownFields drops the fields that the schema lacks, which are otherwise always kept.
func (m *CaffeMessage) DiscardUnknownFields(ctx context.Context) error {
	return m.edit(ctx, &caffev1.Edit{Change: &caffev1.Edit_DiscardUnknown{DiscardUnknown: true}})
}

// Upgrade brings a net or a solver to the current format, as Caffe's tools do.
func (m *CaffeMessage) Upgrade(ctx context.Context) error {
	return m.edit(ctx, &caffev1.Edit{Change: &caffev1.Edit_Upgrade{Upgrade: true}})
}

// Swap exchanges fields with another message of the type, or with no paths, everything.
func (m *CaffeMessage) Swap(ctx context.Context, other *CaffeMessage, paths ...string) error {
	reply, err := m.service().SwapMessages(ctx, &caffev1.SwapMessagesRequest{
		First: m.document(), Second: other.document(), Mask: &fieldmaskpb.FieldMask{Paths: paths},
	})
	if err != nil {
		return err
	}
	first, firstErr := m.contentOf(ctx, reply.First)
	second, err := m.contentOf(ctx, reply.Second)
	if firstErr != nil {
		return firstErr
	}
	if err == nil {
		m.content, other.content = first, second
	}
	return err
}

// Serialize returns the binary, text or JSON form.
func (m *CaffeMessage) Serialize(ctx context.Context, format CaffeFormat) ([]byte, error) {
	number, err := encodeEnum[caffev1.Format](format)
	if err != nil {
		return nil, err
	}
	return m.rewritten(ctx, &caffev1.EditMessageRequest{Format: number})
}

// Save writes the message in the format that the name says, or else in the one that it came in.
func (m *CaffeMessage) Save(ctx context.Context, path string) error {
	format, err := caffeFormatOf(path, m.typeName)
	if err != nil {
		return err
	}
	content, err := m.rewritten(ctx, &caffev1.EditMessageRequest{Format: format})
	if err != nil {
		return err
	}
	return m.lease.Save(ctx, &pb.File{Source: &pb.File_Content{Content: content}}, path)
}

// Arrays returns the blobs of a mean file or a solver state.
func (m *CaffeMessage) Arrays(ctx context.Context) ([]*Array, error) {
	reply, err := m.service().DecodeBlobs(ctx, &caffev1.DecodeBlobsRequest{Message: m.document()})
	if err != nil {
		return nil, err
	}
	return m.lease.arrays(ctx, reply.Blobs)
}

func (m *CaffeMessage) field(ctx context.Context, path string) (FieldState, error) {
	dot := strings.LastIndex(path, ".")
	parent, err := m.ReadAt(ctx, strings.TrimSuffix(path[:dot+1], "."))
	if err != nil {
		return FieldState{}, err
	}
	for _, field := range parent.Fields {
		if field.Name == path[dot+1:] {
			return field, nil
		}
	}
	return FieldState{}, invalid("%s has no field %s", parent.Type, path[dot+1:])
}

func (m *CaffeMessage) edit(ctx context.Context, edit *caffev1.Edit) error {
	content, err := m.rewritten(ctx, &caffev1.EditMessageRequest{Edits: []*caffev1.Edit{edit}})
	if err == nil {
		m.content = content
	}
	return err
}

func (m *CaffeMessage) rewritten(
	ctx context.Context, request *caffev1.EditMessageRequest,
) ([]byte, error) {
	request.Message = m.document()
	reply, err := m.service().EditMessage(ctx, request)
	if err != nil {
		return nil, err
	}
	return m.contentOf(ctx, reply.Message)
}

func (m *CaffeMessage) document() *caffev1.Document {
	document := &caffev1.Document{Type: m.typeName}
	if len(m.content) > 0 {
		file := &pb.File{Source: &pb.File_Content{Content: m.content}}
		document.Content = &caffev1.Document_File{File: file}
	}
	return document
}

func (m *CaffeMessage) contentOf(ctx context.Context, result *caffev1.Document) ([]byte, error) {
	switch content := result.GetContent().(type) {
	case *caffev1.Document_Text:
		return []byte(content.Text), nil
	case *caffev1.Document_Json:
		return []byte(content.Json), nil
	case *caffev1.Document_File:
		handle := content.File.GetHandle()
		if handle == nil {
			return content.File.GetContent(), nil
		}
		defer m.lease.release(handle.GetId())
		var whole bytes.Buffer
		err := m.lease.download(ctx, handle, func(*pb.TransferHeader) (io.Writer, error) {
			whole.Reset()
			return &whole, nil
		})
		return whole.Bytes(), err
	}
	return result.GetBinary(), nil
}

func (m *CaffeMessage) service() caffev1.MessageServiceClient {
	return caffev1.NewMessageServiceClient(m.lease)
}

func assignment(path string, value any) *caffev1.Edit {
	text := fmt.Sprint(value)
	if list := reflect.ValueOf(value); isAxis(list) {
		items := make([]string, list.Len())
		for i := range items {
			item := concrete(list.Index(i))
			if items[i] = fmt.Sprint(item); item.Kind() == reflect.String {
				items[i] = strconv.Quote(items[i])
			}
		}
		text = "[" + strings.Join(items, ", ") + "]"
	}
	return &caffev1.Edit{Change: &caffev1.Edit_Assign{Assign: &caffev1.Assignment{Path: path, Value: text}}}
}

// caffeFormatOf returns the format that a file's name promises. Some names promise a type, too.
func caffeFormatOf(path, typeName string) (caffev1.Format, error) {
	ownSuffix := map[string]string{"NetParameter": "caffemodel", "SolverState": "solverstate"}[typeName]
	suffix, err := formatOf(
		path, "a "+typeName, "", "prototxt", "pbtxt", "txt", "json", "binaryproto", "pb", ownSuffix)
	switch suffix {
	case "":
		return caffev1.Format_FORMAT_UNSPECIFIED, err
	case "prototxt", "pbtxt", "txt":
		return caffev1.Format_FORMAT_TEXT, nil
	case "json":
		return caffev1.Format_FORMAT_JSON, nil
	}
	return caffev1.Format_FORMAT_BINARY, nil
}
