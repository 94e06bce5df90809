package outboard

// A table model's inputs may hold missing values.

import (
	"fmt"
	"math"
	"reflect"
	"strings"
)

func isTableTask(task string) bool { return strings.HasPrefix(task, "table") }

// filled returns columns in which a missing number is NaN and a missing text is "", and whether
// any needed that.
func filled(inputs any) (_ any, changed bool) {
	named := reflect.ValueOf(inputs)
	if named.Kind() != reflect.Map || named.Type().Key().Kind() != reflect.String {
		return inputs, false
	}
	columns := Inputs{}
	for entry := named.MapRange(); entry.Next(); {
		column := entry.Value().Interface()
		if cells, isText, isPlain := cellsOf(reflect.ValueOf(column)); !isPlain {
			fill := numberCell
			if isText {
				fill = textCell
			}
			column, changed = convertEach(cells, fill), true
		}
		columns[entry.Key().String()] = column
	}
	return columns, changed
}

// cellsOf looks through interfaces and pointers, and gives the zero Value for nil. A plain column
// is one that any model takes.
func cellsOf(column reflect.Value) (cells []reflect.Value, isText, isPlain bool) {
	if !isAxis(column) {
		return nil, false, true
	}
	if kind := column.Type().Elem().Kind(); kind != reflect.Interface && kind != reflect.Pointer {
		return nil, false, true
	}
	texts := 0
	isPlain = true
	for i := 0; i < column.Len(); i++ {
		cell := concrete(column.Index(i))
		isPlain = isPlain && cell.IsValid() && cell.Kind() != reflect.Pointer
		if cell = reflect.Indirect(cell); cell.Kind() == reflect.String {
			texts++
		}
		cells = append(cells, cell)
	}
	return cells, texts > 0, isPlain && (texts == 0 || texts == len(cells))
}

func numberCell(cell reflect.Value) any {
	switch {
	case !cell.IsValid():
		return math.NaN()
	case cell.Kind() != reflect.Bool:
		return cell.Interface()
	case cell.Bool():
		return 1.0
	}
	return 0.0
}

func textCell(cell reflect.Value) any {
	switch {
	case !cell.IsValid() || cell.CanFloat() && math.IsNaN(cell.Float()):
		return ""
	case cell.CanInt() || cell.CanUint() || cell.CanFloat():
		return fmt.Sprint(cell)
	}
	return cell.Interface()
}
