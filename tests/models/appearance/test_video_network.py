import torch

from models.appearance.video_network import ConvLstm, VideoNetwork
from models.recipes import VideoInputConfig


def test_conv_lstm_on_one_pixel_matches_pytorchs_lstm():
    conv_lstm, lstm = ConvLstm(3, 4), torch.nn.LSTM(3, 4, batch_first=True)
    gate_indices = torch.arange(16).view(4, 4)[[0, 1, 3, 2]].flatten()  # PyTorch's order is ifgo
    lstm.weight_ih_l0.data = conv_lstm.from_input.weight[gate_indices, :, 1, 1]
    lstm.weight_hh_l0.data = conv_lstm.from_state.weight[gate_indices, :, 1, 1]
    lstm.bias_ih_l0.data = conv_lstm.from_input.bias[gate_indices]
    lstm.bias_hh_l0.data.zero_()
    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(conv_lstm(x[..., None, None])[..., 0, 0], lstm(x)[0])


def test_the_forget_gate_bias_starts_at_one():
    gate_biases = ConvLstm(3, 4).from_input.bias.view(4, 4)
    assert (gate_biases == 1).all(dim=1).tolist() == [False, True, False, False]


def test_attention_has_mean_one_in_every_frame():
    network = VideoNetwork(VideoInputConfig("resnet10t", hidden=8), 2, pretrained=False).eval()
    clips = 255 * torch.rand(1, 2, 64, 64, 3)
    clips[:, 1] /= 8
    _, attention = network.compute_attention(clips)
    torch.testing.assert_close(attention.mean(dim=(2, 3, 4)), torch.ones(1, 2))
