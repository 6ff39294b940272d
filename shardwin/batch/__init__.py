"""From the buffer to batches: conversion, the gather and recycled memory."""
