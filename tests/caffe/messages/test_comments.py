def test_an_edit_keeps_each_comment_with_its_field(caffe):
    solver = caffe.open(
        b"# Caf\xe9's solver\r\nmomentum: 0.9  # as in the paper\r\n# the rate\r\nbase_lr: 0.1\r\n"
        b'# gone\r\ngamma: 2\r\nnet: "a#b"  # one\r\n# the end'
    )
    solver.set({"base_lr": 0.5, "gamma": None})
    assert solver.content == (
        b"# the rate\nbase_lr: 0.5\n# Caf\xe9's solver\nmomentum: 0.9  # as in the paper\n"
        b'# gone\nnet: "a#b"  # one\n# the end\n'
    )


def test_a_layers_comments_follow_it_through_an_upgrade(caffe):
    net = caffe.open(
        b"""input: "x" input_shape { dim: 1 }
        # rectify
        layers { name: "r" type: RELU bottom: "x" top: "r"
          relu_param {
            negative_slope: 0.5  # leaky
          } }"""
    )
    net.upgrade()
    assert b'# rectify\nlayer {\n  name: "r"' in net.content
    assert b"    negative_slope: 0.5  # leaky\n" in net.content
