package outboard

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"google.golang.org/grpc"

	pb "outboard/pb/v1"
)

// outgoing sends the files of one call. What it uploads lasts until it is closed.
type outgoing struct {
	lease   *Lease
	inlined int64
	uploads []uint64
}

func (o *outgoing) close() { o.lease.release(o.uploads...) }

// model sends a model's file or folder, with what belongs to it, or has the worker fetch it.
func (o *outgoing) model(ctx context.Context, source string) (*pb.File, error) {
	if isHubName(source) {
		pinned, err := o.lease.fetchModel(ctx, source)
		return &pb.File{Source: &pb.File_Hub{Hub: pinned}}, err
	}
	path, remove, err := packed(ctx, source, filesToLoad)
	if err != nil {
		return nil, err
	}
	defer remove()
	return o.file(ctx, path, false)
}

// file sends a file by value while the call has room, and else in chunks.
func (o *outgoing) file(ctx context.Context, path string, isDataset bool) (*pb.File, error) {
	file, size, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if o.inlined+size <= int64(inlineBytes) {
		o.inlined += size
		content, err := io.ReadAll(file)
		progressOf(ctx)(size, size)
		return &pb.File{Source: &pb.File_Content{Content: content}}, err
	}
	header := &pb.TransferHeader{Size: uint64(size), DataSet: isDataset}
	handle, err := o.lease.upload(ctx, header, file)
	if err != nil {
		return nil, err
	}
	o.uploads = append(o.uploads, handle.GetId())
	return &pb.File{Source: &pb.File_Handle{Handle: handle}}, nil
}

func openRegular(path string) (*os.File, int64, error) {
	info, err := os.Stat(path) // First, because opening a FIFO would wait.
	if err != nil {
		return nil, 0, err
	}
	if !info.Mode().IsRegular() {
		return nil, 0, invalid("%s is not a regular file; send a folder as a zip archive", path)
	}
	file, err := os.Open(path)
	return file, info.Size(), err
}

func isHubName(source string) bool { return strings.HasPrefix(source, "hf:") }

// fetchModel has the lease's replica download a model, and returns its name with its commit.
func (l *Lease) fetchModel(ctx context.Context, name string) (pinned string, err error) {
	err = l.conn.retrying(ctx, (*Error).transient, func() error {
		call, err := pb.NewHubServiceClient(l.conn).FetchModel(ctx, &pb.FetchModelRequest{Name: name})
		return receiveEach(call, err, func(reply *pb.FetchModelResponse) error {
			if pinned = reply.Source; reply.TotalBytes > 0 {
				progressOf(ctx)(int64(reply.DoneBytes), int64(reply.TotalBytes))
			}
			return nil
		})
	})
	return pinned, err
}

// receiveEach reads a stream to its end, unless it failed to open.
func receiveEach[R any](call grpc.ClientStream, err error, take func(*R) error) error {
	for err == nil {
		reply := new(R)
		if err = call.RecvMsg(reply); err == io.EOF {
			return nil
		} else if err == nil {
			err = take(reply)
		}
	}
	return err
}

// members holds the paths of local files, by their names in an archive.
type members map[string]string

// visibleFiles lists a file, or a folder's through any links, less names that begin with a dot.
func visibleFiles(path string) (members, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.IsDir() {
		return members{filepath.Base(path): path}, nil
	}
	files := members{}
	return files, files.addFolder(path, "", []fs.FileInfo{info})
}

func (m members) addFolder(folder, prefix string, above []fs.FileInfo) error {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		path := folder + string(filepath.Separator) + entry.Name() // Join would undo a link's "..".
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		for _, outer := range above {
			if os.SameFile(outer, info) {
				return invalid("%s is a link to a folder that holds it", path)
			}
		}
		if info.Mode().IsRegular() {
			m[prefix+entry.Name()] = path
		} else if info.IsDir() {
			if err := m.addFolder(path, prefix+entry.Name()+"/", append(above, info)); err != nil {
				return err
			}
		}
	}
	return nil
}

// addBeside adds the files that have a stem and one of these suffixes.
func (m members) addBeside(stem string, suffixes []string) {
	for _, suffix := range suffixes {
		if isFile(stem + suffix) {
			m[filepath.Base(stem+suffix)] = stem + suffix
		}
	}
}

// A Hugging Face model's own files are at most one folder deep, and not a trainer's checkpoints.
var notPretrained = regexp.MustCompile(`^checkpoint-\d+/|/.*/`)

// filesToLoad lists a model's file or folder, as a worker's LoadModel needs it.
func filesToLoad(path string) (members, error) {
	if commit, err := os.ReadFile(filepath.Join(path, "refs", "main")); err == nil { // The hub's cache.
		path = filepath.Join(path, "snapshots", strings.TrimSpace(string(commit)))
	}
	files, err := visibleFiles(path)
	if err != nil {
		return nil, err
	}
	if stem, ok := cutSuffix(path, ".onnx"); ok && isFile(path) {
		files.addBeside(stem, strings.Fields(pb.Default_FileNames_OnnxData))
	}
	if files.isPretrained() { // Which may hold the same weights in several other formats.
		for name := range files {
			if notPretrained.MatchString(name) || !endsIn(name, pb.Default_FileNames_Pretrained) {
				delete(files, name)
			}
		}
	}
	return files, nil
}

func (m members) isPretrained() bool {
	for name := range m {
		if endsIn(name, ".safetensors") {
			return m["config.json"] != "" || m["modules.json"] != ""
		}
	}
	return false
}

// filesToPublish lists what a models folder would count as a model's own, by its path there.
func filesToPublish(path string) (members, error) {
	if filepath.Base(path) == "saved_model.pb" {
		path = filepath.Dir(path)
	}
	own, err := filesToLoad(path)
	if err != nil {
		return nil, err
	}
	stem := strings.TrimRight(path, "/"+string(filepath.Separator))
	for _, item := range strings.Fields(pb.Default_FileNames_Companions) {
		suffix, others, _ := strings.Cut(item, ":")
		if before, ok := cutSuffix(path, suffix); ok && isFile(path) {
			stem = before
			own.addBeside(stem, strings.Fields(strings.ReplaceAll(others, ",", " ")))
			break
		}
	}
	files := members{}
	for name, each := range own {
		files["model/"+name] = each
	}
	if isFile(stem + ".toml") {
		files["model.toml"] = stem + ".toml"
	}
	return files, nil
}

// formatOf returns a path's suffix without its dot, which must be one of the formats. If the name
// promises no format, as /dev/stdout does not, it is the first of them.
func formatOf(path, what string, formats ...string) (string, error) {
	suffix := strings.ToLower(filepath.Ext(path))
	var endings []string
	for _, format := range formats {
		if format == strings.TrimPrefix(suffix, ".") {
			return format, nil
		} else if format != "" {
			endings = append(endings, "."+format)
		}
	}
	if endsIn(suffix, pb.Default_FileNames_Formats) {
		return "", invalid("cannot write %s to %s, which is the name of a %s file; end the name in %s",
			what, path, suffix, strings.Join(endings, " or "))
	}
	return formats[0], nil
}

// endsIn takes suffixes in lower case, with spaces between them.
func endsIn(name, suffixes string) bool {
	for _, suffix := range strings.Fields(suffixes) {
		if _, ok := cutSuffix(name, suffix); ok {
			return true
		}
	}
	return false
}

// cutSuffix ignores letter case.
func cutSuffix(name, suffix string) (before string, found bool) {
	if at := len(name) - len(suffix); at >= 0 && strings.EqualFold(name[at:], suffix) {
		return name[:at], true
	}
	return name, false
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// sourceName is what a version records of the paths or hub name that it came from.
func sourceName(sources ...string) string {
	var names []string
	for _, source := range sources {
		if isHubName(source) {
			names = append(names, source)
		} else if source != "" {
			names = append(names, baseName(source))
		}
	}
	return strings.Join(names, ", ")
}

// baseName is the last part of a path, also of one such as ".".
func baseName(path string) string {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	return strings.ToValidUTF8(filepath.Base(path), "\ufffd")
}
